"""The entry point: one message and an exit status for whatever a user can mend."""

import errno
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence

from trace_analysis.heartbeat import beating, doing
from trace_data import DataError
from trace_jax.errors import Diverged, TraceError, unknown
from trace_launch import data, flags, process
from trace_launch.process import FAILED, OK, REFUSED, say


def execute(words: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        if "--version" in words[:1]:
            print(f"trace-jax {importlib.metadata.version('trace-jax')}")
            return OK
        if not words or {"--help", "-h"} & set(words) or words[0] == "help":
            print(flags.help_text(next((word for word in words if word in flags.COMMANDS), None)))
            return OK if words else REFUSED
        if words[0] not in flags.COMMANDS:
            raise unknown("command", words[0], flags.COMMANDS)
        given, arguments = flags.parse(words[0], words[1:])
        if words[0] in ("run", "train", "sweep"):
            data.refuse_early(given)
        process.join_hosts(given)
        is_long = words[0] in ("run", "replay") and bool({"checkpoints", "skill"} & given.keys())
        with beating(is_long):
            with doing("Starting"):  # only now is JAX imported, after `main` has set the process up
                module = importlib.import_module(f"trace_launch.{flags.COMMANDS[words[0]].module}")
            return getattr(module, words[0])(given, *arguments)
    except (TraceError, DataError) as error:
        say(f"error: {error}")
        return FAILED if isinstance(error, Diverged) else REFUSED
    except OSError as error:
        if error.errno in (None, errno.EPIPE):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space" if full else "Mend that"
        say(
            f"error: {error}. {remedy}, then repeat the command: it goes on from the "
            "last good point."
        )
        return FAILED


def main() -> None:
    process.configure_process()
    status = FAILED
    try:
        with process.stopping_at_once():
            status = execute(sys.argv[1:])
            sys.stdout.flush()
            sys.exit(status)
    except BrokenPipeError:  # its reader, such as `head`, has had enough
        os._exit(128 + signal.SIGPIPE)
    except process.Interrupted as interrupted:
        print(
            f"\nStopped by {interrupted}. Repeat the command to go on.", file=sys.stderr, flush=True
        )
        # All that matters is on disk, and a worker may be deep in a long computation.
        os._exit(128 + interrupted.number)
    except Exception as error:
        if cause := process.lost_connection(error):
            say(
                f"error: Another host has stopped, and its messages say why ({cause}). Repeat the "
                "command on every host to go on."
            )
            os._exit(FAILED)  # JAX's own exit would abort
        raise
    finally:
        if status != OK:
            process.leave_hosts(status)
