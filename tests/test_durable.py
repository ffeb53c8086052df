import os

from rankd.durable import atomic_write, private_folder


def test_a_private_folder_is_the_owners_alone_and_other_files_keep_the_umask(tmp_path):
    umask = os.umask(0o022)
    try:
        (tmp_path / "state/models/main").mkdir(parents=True)
        for name in ("state/models/main/old", "shared"):
            (tmp_path / name).touch()
        (tmp_path / "state/models/link").symlink_to(tmp_path / "shared")
        private_folder(tmp_path / "state/models")
        private_folder(tmp_path / "other/journal")
        for name in ("state/models/main/new", "other/journal/new", "state/output"):
            with atomic_write(tmp_path / name) as draft:
                draft.write_text("a")
    finally:
        os.umask(umask)
    assert {str(path.relative_to(tmp_path)): path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {
        **dict.fromkeys(["state", "other"], 0o755),
        **dict.fromkeys(["shared", "state/models/link", "state/output"], 0o644),
        **dict.fromkeys(["state/models", "state/models/main", "other/journal"], 0o700),
        **dict.fromkeys(["state/models/main/old", "state/models/main/new", "other/journal/new"], 0o600),
    }
