"""Fingerprints of weights on disk, for engines that do not hand their model to a connector."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

from tierkv.errors import ConfigError
from tierkv.keys import digest

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_CHUNK_BYTES = 2**24


def checkpoint_files(name_or_path: str, revision: str | None = None) -> list[Path]:
    """The weights and configuration in a folder, or in a hub model's downloaded snapshot."""
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return [path]
    folder = path if path.is_dir() else _snapshot(name_or_path, revision)
    files = sorted(file for file in (folder.iterdir() if folder else ()) if _matters(file) and file.is_file())
    if not any(file.suffix in _WEIGHTS for file in files):
        raise ConfigError(
            f"tierkv finds no weight files for {name_or_path!r} to fingerprint. Set `fingerprint` to text that "
            "changes whenever the weights do."
        )
    return files


def _matters(file: Path) -> bool:
    is_config = file.name.endswith(("config.json", "params.json")) and not file.name.startswith(
        ("tokenizer", "generation")
    )
    return is_config or file.suffix in _WEIGHTS or file.suffix == ".py"


def _snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for known in ("config.json", "adapter_config.json", "params.json"):
        try:
            if isinstance(found := try_to_load_from_cache(name, known, revision=revision), str):
                return Path(found).parent
        except ValueError:  # Not a hub name.
            break
    return None


def is_hub_blob(file: Path) -> bool:
    """The hub's cache names each file by a hash of its contents, so there is no need to read it."""
    return file.is_symlink() and "blobs" in file.resolve().parts[-3:] and file.parent.parent.name == "snapshots"


def _hash_file(file: Path) -> bytes:
    if is_hub_blob(file):
        return digest(file.name, file.resolve().name)
    hasher = xxh3_128()
    with open(file, "rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            hasher.update(chunk)
    return digest(file.name, hasher.digest())


def checkpoint_fingerprint(name_or_path: str, revision: str | None = None) -> str:
    try:
        with ThreadPoolExecutor(8) as pool:
            return digest(*pool.map(_hash_file, checkpoint_files(name_or_path, revision))).hex()
    except OSError as error:
        raise ConfigError(f"Cannot read the weights of {name_or_path!r} to fingerprint them: {error}") from None
