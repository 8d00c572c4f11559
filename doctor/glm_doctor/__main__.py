"""The program's entry point."""

import atexit
import gc
import sys


def _skip_the_last_sweep() -> None:
    if "triton" not in sys.modules:  # torch may import it, and it reports frozen objects as leaks
        gc.freeze()


def run() -> None:
    # Syntax trees are many objects and no garbage: they are freed a batch at a time.
    # Sweeping them would be a fifth of `check`'s time.
    gc.set_threshold(600_000)
    atexit.register(_skip_the_last_sweep)
    from .cli import main, unexpanded_arguments

    try:
        main(unexpanded_arguments(), prog_name="glm-doctor")
    except Exception as error:  # Python's own status, 1, would say that errors were found
        import traceback

        place = traceback.extract_tb(error.__traceback__)[-1]
        print(
            f"glm-doctor: cannot go on, for a reason it does not know: {error!r} ({place.name}:{place.lineno})",
            file=sys.stderr,
        )
        sys.exit(2)


if __name__ == "__main__":
    run()
