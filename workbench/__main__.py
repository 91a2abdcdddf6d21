"""The command line, `python -m workbench`, serves models or checks the machine."""

import shlex
import signal
import sys

import workbench
from workbench.kernel_ext.commands import CHECK_FLAGS, LAUNCH_FLAGS, SERVE_FLAGS
from workbench.kernel_ext.flags import Words, describe_flags, in_flag_terms, parse
from workbench.kernel_ext.look_ups import look_up
from workbench.render.page import printable
from workbench.types.checking import as_flag
from workbench.types.errors import InputError, WorkbenchError

_FLAGS = [*SERVE_FLAGS, *LAUNCH_FLAGS]
_USAGE = "python -m workbench serve SOURCE [FLAGS]"
_CONFIG_USAGE = "python -m workbench serve --config FILE"
_CHECK_USAGE = "python -m workbench check [--device cuda|mps|cpu]"


def _serve(argv: list[str]) -> None:
    from workbench.kernel_ext.terminal_server import serve_until_stopped

    arguments, options = parse(Words(shlex.join(argv)), _FLAGS)
    options = look_up(_FLAGS, options, {})
    settings = {flag.name: options.pop(flag.name) for flag in SERVE_FLAGS if flag.name in options}
    if arguments[:1] != ["serve"] or len(arguments) != (1 if "config" in settings else 2):
        raise InputError(f"Use it as: {_USAGE}, or {_CONFIG_USAGE}.", "--help lists the flags.")
    if "config" in settings and options:
        raise InputError(f"{as_flag(min(options))} is an option of one model.", "Set it in the config.")
    serve_until_stopped(settings, arguments[1] if arguments[1:] else None, options)


def _check(argv: list[str]) -> int:
    arguments, options = parse(Words(shlex.join(argv)), CHECK_FLAGS)
    if arguments:
        raise InputError(f"Use it as: {_CHECK_USAGE}.")
    print(report := workbench.check(**options))
    return 0 if report.passed else 1


def main(argv: list[str]) -> int:
    """Run the command line, and return its exit status."""
    if not argv or {"-h", "--help"} & set(argv):
        print(f"{_USAGE}\n{_CONFIG_USAGE}\n{_CHECK_USAGE}\npython -m workbench --version\n")
        print("check proves that this machine runs models rightly, and exits with 1 if it does not.")
        print(f"serve launches a model and serves it on an OpenAI endpoint.\n\n{describe_flags(_FLAGS)}")
        return 0
    if argv == ["--version"]:
        print(workbench.__version__)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if argv[0] == "check":
            return _check(argv[1:])
        _serve(argv)
    except KeyboardInterrupt:
        return 130 if argv[0] == "check" else 0  # that is how a server is ended
    except WorkbenchError as error:
        message = in_flag_terms(error, _FLAGS) if isinstance(error, InputError) else error
        print(printable(f"Workbench: {message}"), file=sys.stderr)
        for model in workbench.models():  # there is no %llm logs to ask afterwards
            if not model._deployment.is_unclaimed:
                print(printable(model.logs()), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
