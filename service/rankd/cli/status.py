"""The command `rankd status`, and how it prints its diagnosis."""

from typing import Any

from typer import Exit, Typer

from rankd.cli.options import Json, OptionalConfig
from rankd.cli.output import print_json, print_table

app = Typer()


@app.command()
def status(config: OptionalConfig = None, json: Json = False) -> None:
    """Show what is live, and whether anything is wrong.

    The command names the locations in use, each model's live version, and how far the hourly loop is behind. It changes
    nothing, and exits with 1 if it finds a problem.
    """
    from rankd.diagnosis import diagnose

    found = diagnose(config)
    (print_json if json else _print_status)(found)
    raise Exit(0 if found["ok"] else 1)


def _print_status(found: dict[str, Any]) -> None:
    lines = {"config": found["config"] or "none", **found["storage"]}
    if loop := found["loop"]:
        running = "running" if loop["trainer_running"] else "not running"
        lines["trainer"] = f"{running}; {loop['trainer']}" if loop["trainer"] else running
        oldest = loop["oldest_waiting_event"]
        waiting = f"events have been waiting since {oldest}" if oldest else "no events are waiting"
        lines["journal"] = f"{loop['journal_fill']:.0%} full; {waiting}"
    print("".join(f"{name:<9}{value}\n" for name, value in lines.items()))
    if found["models"]:
        rows = (
            [
                model["name"],
                model["live"],
                model["learned_until"],
                _format_duration(model["behind_seconds"]),
                model["last_outcome"],
            ]
            for model in found["models"]
        )
        print_table(["model", "live version", "learned until", "behind", "last outcome"], rows)
        print()
    for note in found["notes"]:
        print(f"Note: {note}")
    print("\n".join(f"Problem: {problem}" for problem in found["problems"]) or "Nothing is wrong.")


def _format_duration(seconds: int | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 2 * 3600:
        return f"{seconds // 60} min"
    if seconds < 2 * 86_400:
        return f"{seconds // 3600} h"
    return f"{seconds // 86_400} days"
