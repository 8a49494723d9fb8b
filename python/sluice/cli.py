"""The `sluice` command: the engine's own, with scripts and the models of `transformers` added."""

import importlib.util
import json
import os
import re
import runpy
import signal
import socket
import sys

from sluice import settings
from sluice.errors import InputError
from sluice.extension import native

# -P keeps the working directory, which may hold a folder named sluice, off the workers' path.
_OWN_COMMAND = [sys.executable, "-P", "-m", "sluice"]
_SCRIPT_WORKER = "--script-worker"
_SETTING = re.compile(r"(model|lora|data|eval|parallel|schedule|train|optimizer|checkpoint|failure|network)\.\w+=")


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == [_SCRIPT_WORKER]:
        _be_script(arguments[1:])
        return
    # The engine handles Ctrl-C itself, and could not hear of it from Python.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if arguments[:1] == ["run"] and arguments[1:] and arguments[1].endswith(".py"):
        code = _run_script(arguments[1], arguments[2:])
    else:
        code = native.run_command(_OWN_COMMAND, ["sluice", *arguments], _open_model)
    sys.exit(code)


def _open_model(folder: str, name: str, dropout: float | None, precision: str, trust_remote_code: bool) -> object:
    if importlib.util.find_spec("transformers") is None:
        raise InputError("this model is not built in, so it trains through transformers: pip install transformers")
    from sluice.hf.family import CausalModel

    return CausalModel(folder, name, dropout, precision, trust_remote_code)


def _run_script(script: str, arguments: list[str]) -> int:
    """Arguments such as parallel.pipeline=4 are for the script's pipelines. The rest, and all after --, are its own."""
    if not os.path.isfile(script):
        return native.conclude(InputError.code, f"{script}: No such file")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    overrides = [each for each in arguments[:end] if _SETTING.match(each)]
    own = [each for each in arguments[:end] if not _SETTING.match(each)] + arguments[end + 1 :]
    os.environ[settings.OVERRIDES_VARIABLE] = json.dumps(overrides)
    # A free port, for the script's own torch.distributed.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    return native.run_script([*_OWN_COMMAND, _SCRIPT_WORKER, script, *own], overrides, port)


def _be_script(arguments: list[str]) -> None:
    """Runs the script as Python would. The worker has a process group of its own, so Ctrl-C comes once, by relay."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(native.RELAYED_INTERRUPT, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
    runpy.run_path(arguments[0], run_name="__main__")
