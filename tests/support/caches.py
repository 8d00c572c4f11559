"""A Hugging Face cache, laid out as the Hub's client does it."""

import hashlib

from .systems import CAN_LINK

COMMIT = "a" * 40


def cache_on_hub(folder, home, model_id):
    repository = home / "hub" / f"models--{model_id.replace('/', '--')}"
    snapshot = repository / "snapshots" / COMMIT
    for directory in (snapshot, repository / "blobs", repository / "refs"):
        directory.mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for path in folder.iterdir():
        if not CAN_LINK:  # the client then keeps plain files
            (snapshot / path.name).write_bytes(path.read_bytes())
            continue
        blob = hashlib.sha1(path.read_bytes()).hexdigest()
        (repository / "blobs" / blob).write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../blobs/{blob}")
    return snapshot
