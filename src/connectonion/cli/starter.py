"""The process that the user started, as a verb sees it: the verb's own, or the launcher for which a worker runs it."""


class Starter:
    """This process itself, whose streams last as long as it does, and whose job control is the kernel's."""

    def wait_to_read(self) -> None:
        """Return once stdin may be read. Raises OSError if the verb ended first."""

    def wait_to_set_modes(self) -> None:
        """Return once the modes of the terminal on stdin may be changed."""


current = Starter()  # a worker puts each launcher here
