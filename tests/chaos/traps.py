"""The outside of `rigged.py`: start workers from it, and set their traps."""

from pathlib import Path

from tests.support import until


def rig_workers(app):
    """Have the app's workers start with traps in them. Gives the `env` for `app.worker`."""
    app.faust = [app.bin / "faust", "-A", "tests.chaos.rigged"]
    return {"PYTHONPATH": str(Path(__file__).parents[2])}


def set_trap(worker, text):
    """`text` is a point and an action, and then `again` if the trap is to stay set."""
    draft = worker.datadir.parent / "trap"
    draft.write_text(text)
    draft.rename(draft.with_name(f"trap-{worker.pid}"))


def spring_trap(worker, text):
    """Set a trap, and wait until the worker has walked into it."""
    set_trap(worker, text)
    sprung = worker.datadir.parent / f"sprung-{worker.pid}"
    until(sprung.exists, what=f"the trap `{text}`")
    sprung.unlink()
