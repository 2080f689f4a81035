"""Build the native launcher into the wheel as `co`. Where that fails, `co` stays the Python entry point."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LauncherHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        if sys.platform != "linux":
            return
        source, program = f"{self.root}/src/connectonion/cli/launcher.c", f"{self._folder.name}/co"
        command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-s", "-o", program, source]
        try:
            # Loading the C library takes longer than all that the launcher does, but not every system has a static one.
            if subprocess.run([*command, "-static"], capture_output=True).returncode:
                subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"`co` will be the Python launcher, as the native one was not built: {error}")
            return
        del self.metadata.core.scripts["co"]
        build_data["shared_scripts"][program] = "co"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
