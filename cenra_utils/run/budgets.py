"""What a run was under each of its other budgets, so that an extension loses nothing and can be taken back."""

import shutil
from pathlib import Path

from cenra_utils import files

SHELVES = "budgets"
MARK = "restoring"  # stands in the run folder while that is neither the one run nor the other
STAYING = (SHELVES, MARK, "lock", "wandb")


def shelf(run: Path, total: int) -> Path:
    return run / SHELVES / str(total)


def half_restored(run: Path) -> bool:
    return (run / MARK).exists()


def own_entries(run: Path) -> list[Path]:
    """The user's own folders, and runs inside this one, are not part of it."""
    entries = (entry for entry in run.iterdir() if entry.name not in STAYING)
    return [entry for entry in entries if entry.is_file() or entry.name in ("videos", "imports")]


def copy(entries: list[Path], folder: Path) -> None:
    for entry in entries:
        if entry.is_dir():
            shutil.copytree(entry, folder / entry.name, dirs_exist_ok=True)
        else:
            with entry.open("rb") as source, files.replacing(folder / entry.name) as target:
                shutil.copyfileobj(source, target)


def keep(run: Path) -> None:
    """Copies the run, as a whole run folder, to the shelf of its present budget."""
    place = shelf(run, files.read_json(run / "config.json")["flags"]["total_timesteps"])
    if (place / "result.json").exists() and not (run / "result.json").exists():
        return  # an extension was cut off as it began
    draft = place.with_suffix(".tmp")
    files.make_folder(draft)
    with files.writing(place):
        copy(own_entries(run), draft)
        shutil.rmtree(place, ignore_errors=True)
        draft.rename(place)


def restore(run: Path, total: int) -> None:
    """Shelves the run and brings back what it was under this budget. After a kill, another call finishes the work."""
    if not half_restored(run):
        keep(run)
        files.write_bytes(run / MARK, str(total).encode())
    place = shelf(run, int((run / MARK).read_text()))
    with files.writing(run):
        for name in ("result.json", "checkpoint.pt", "checkpoint.previous.pt"):
            (run / name).unlink(missing_ok=True)
        copy(own_entries(place), run)
        (run / MARK).unlink()
