"""`adflow sessions`: run a task on the workers, and print its statistics.

`adflow --help` imports this module, so what is slow to import is imported where it is used.
"""

import time
from typing import Any

import click

from adflow.cli.client import Client, connect, segment
from adflow.cli.listing import describe_expired, json_flag
from adflow.cli.render import print_json, print_table, printable, show, warn
from adflow.errors import UserError

_POLL_S = 0.2
# Where there is no terminal to redraw, progress is a line this often.
_LINE_EVERY_S = 2


@click.command()
@click.option("--task", "path", metavar="FILE", help="The task, as JSON; - is standard input.  [default: {}]")
@click.option("--encoding", default="utf-8", show_default=True, help="The text encoding of the task's file.")
@click.option("--id", "task_id", metavar="UUID", help="Show an earlier task, and run none.")
@json_flag
@connect
def sessions(client: Client, path: str | None, encoding: str, task_id: str | None, as_json: bool) -> None:
    """Run a task over the stored sessions: lengths, a sample, top categories."""
    if path is not None and task_id is not None:
        raise click.UsageError("give either --task or --id")
    if task_id is None:
        from adflow.formats.files import read_text
        from adflow.jobs.sessions.task import parse_task

        task = parse_task("" if path is None else read_text(path, encoding=encoding))
        task_id = client.post("/api/sessions/start", task)["task_id"]
    answer = _wait_for(client, task_id)
    if answer.pop("state") == "failed":
        raise UserError(printable(answer["error"]))
    (print_json if as_json else print_sessions)(answer)


def _wait_for(client: Client, task_id: str) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    next_line_s = time.monotonic() + _LINE_EVERY_S
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("Reading sessions", total=1)
            while (answer := client.get(f"/api/sessions/{segment(task_id)}"))["state"] == "running":
                progress.update(bar, completed=answer["progress"])
                if not console.is_terminal and time.monotonic() >= next_line_s:
                    warn(f"Task {task_id}: {answer['progress']:.0%}")
                    next_line_s = time.monotonic() + _LINE_EVERY_S
                time.sleep(_POLL_S)
    except KeyboardInterrupt:
        warn(f"The task goes on; see it with `adflow sessions --id {task_id}`.")
        raise
    return answer


def print_sessions(answer: dict[str, Any]) -> None:
    from adflow.jobs.sessions.task import PROFILE_KEYS

    total = answer["sessions"]
    show(f"Task {answer['task_id']}: {total:,} session{'' if total == 1 else 's'}", bold=True)
    if expired := answer.get("expired"):
        show(describe_expired(expired))
    elif not total and (keys := sorted(PROFILE_KEYS.intersection(answer["task"]))):
        warn(f"Filtering by {', '.join(keys)} needs the users' profiles, spelled exactly as in the task.")
    for key, label in (("visit_length", "length"), ("step_length", "steps")):
        ratios = answer[f"{key}_ratio"]
        rows = [
            {label: bucket, "sessions": count, "share": f"{ratios[bucket]:6.1%}"}
            for bucket, count in answer[key].items()
        ]
        show()
        print_table(rows, title=f"Sessions by {label}")
    categories = answer["categories"]
    show()
    print_table(categories, ["category", "clicks", "orders", "payments"], "Top categories")
    show()
    print_table(
        ({"category": entry["category"], **top} for entry in categories for top in entry["sessions"]),
        title="Top sessions of each category",
    )
    show()
    print_table(map(_sample_row, answer["sample"]), title=f"Random sample (times in {answer['timezone']})")


def _sample_row(entry: dict[str, Any]) -> dict[str, Any]:
    lists = {"searched": entry["search_keywords"], "clicked": entry["click_category_ids"]}
    activity = "; ".join(f"{verb} {', '.join(ids)}" for verb, ids in lists.items() if ids)
    return {
        "start": entry["start_time"][:19].replace("T", " "),
        **{key: entry[key] for key in ("session", "user", "seconds", "steps")},
        "activity": activity + ("; and more" if entry["truncated"] else ""),
    }


COMMANDS = (sessions,)
