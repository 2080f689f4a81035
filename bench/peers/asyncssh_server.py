"""An asyncssh server with no shell: PORT HOST_KEY AUTHORIZED_KEYS. `noop` is answered in the process."""

import asyncio
import sys

import asyncssh


async def handle(process: asyncssh.SSHServerProcess) -> None:
    if process.command == "noop":
        process.stdout.write(b"ok")
        process.exit(0)
        return
    child = await asyncio.create_subprocess_exec(*process.command.split(), stdout=asyncio.subprocess.PIPE)
    process.stdout.write((await child.communicate())[0])
    process.exit(child.returncode)


async def main(port: str, host_key: str, authorized: str) -> None:
    options = {"server_host_keys": [host_key], "authorized_client_keys": authorized, "encoding": None}
    await asyncssh.listen("127.0.0.1", int(port), process_factory=handle, max_sessions=256, **options)
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
