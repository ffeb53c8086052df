"""`rankd status`."""

from typing import Any

from typer import Exit, Typer

from rankd.cli.options import Json, OptionalConfig
from rankd.cli.output import print_json, print_table

app = Typer()


@app.command()
def status(config: OptionalConfig = None, json: Json = False) -> None:
    """Say what is in use, what is live, how far the loop is behind and what is wrong. A problem exits with 1."""
    from rankd.diagnosis import diagnose

    (print_json if json else _print_status)(found := diagnose(config))
    raise Exit(0 if found["ok"] else 1)


def _print_status(found: dict[str, Any]) -> None:
    lines, loop = {"config": found["config"] or "none", **found["storage"]}, found["loop"]
    if loop:
        running = "running" if loop["trainer_running"] else "not running"
        lines["trainer"] = f"{running}; {loop['trainer']}" if loop["trainer"] else running
        waiting = (
            f"events wait since {loop['oldest_waiting_event']}" if loop["oldest_waiting_event"] else "no event waits"
        )
        lines["journal"] = f"{loop['journal_fill']:.0%} full; {waiting}"
    print("".join(f"{name:<9}{value}\n" for name, value in lines.items()))
    if found["models"]:
        rows = (
            [
                model["name"],
                model["live"],
                model["learned_until"],
                _duration(model["behind_seconds"]),
                model["last_outcome"],
            ]
            for model in found["models"]
        )
        print_table(["model", "live version", "learned until", "behind", "last outcome"], rows)
        print()
    for note in found["notes"]:
        print(f"Note: {note}")
    print("\n".join(f"Problem: {problem}" for problem in found["problems"]) or "Nothing is wrong.")


def _duration(seconds: int | None) -> str | None:
    if seconds is None:
        return None
    return (
        f"{seconds // 60} min"
        if seconds < 7200
        else f"{seconds // 3600} h"
        if seconds < 172_800
        else f"{seconds // 86_400} days"
    )
