"""Fetches the kernels from the Hub, and falls back to its cache or the bundled copy."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from .._common.arguments import check_folder
from .._common.errors import LoadError, describe, warn_of_fallback
from .._common.progress import announced
from . import packing
from .builds import Build, Found, abbreviates, open_bundled, variant_in, variant_name
from .cache import Cache
from .download import Download, Timeout
from .snapshot import Origin, built_files


def _require_client() -> None:
    try:
        from huggingface_hub.constants import REPO_TYPE_KERNEL  # noqa: F401
    except ImportError as error:
        raise LoadError(f"that needs `pip install 'huggingface_hub>=1.10'` ({describe(error)})") from error


def _is_offline() -> bool:
    """Also reads the environment, because the Hub's client reads HF_HUB_OFFLINE only once, at import."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def _ref(version: int, revision: str | None) -> str:
    return revision or f"v{version}"


def _local_variant(repo_id: str) -> Path | None:
    """Returns the variant that LOCAL_KERNELS puts in the repository's place, if it names that repository.

    As in `kernels`, the folder there may be a checkout, its `build/` or one variant.
    """
    entries = (entry.partition("=") for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
    path = {name: path for name, _, path in entries}.get(repo_id)
    if path is None:
        return None
    folder = check_folder("LOCAL_KERNELS", path)
    return next((inner for inner in (variant_in(folder), folder / variant_name()) if inner.is_dir()), folder)


def _open_local(variant: Path, version: int, revision: str | None) -> Found:
    build = Build.checked(variant, version)
    local = f"local-{packing.fingerprint(packing.read_sources(variant))}"
    if revision not in (None, local):
        raise LoadError(f"LOCAL_KERNELS puts revision {local} in its place")
    return Found(build.imported(), "hub", local)


def _fetch(repo_id: str, version: int, revision: str | None, timeout: Timeout) -> Found:
    """Returns exactly the requested revision, or raises. The caller handles fallbacks."""
    if (variant := _local_variant(repo_id)) is not None:
        return _open_local(variant, version, revision)
    _require_client()
    cache, ref = Cache.of(repo_id), _ref(version, revision)
    commit, build = next(cache.whole(ref, version), ("", None))
    if build is not None and (abbreviates(ref, commit) or _is_offline()):
        return Found(build.imported(), "cache", commit)
    if _is_offline():
        raise LoadError(f"HF_HUB_OFFLINE is set, and {cache.folder} holds no whole copy")
    with announced(f"fetching {repo_id} from the Hub"):
        download = Download(repo_id, timeout)
        latest = download.commit_of(ref)
        if build is None or latest != commit:
            download.fetch(latest, [variant_name()], cache.root)
            build = cache.downloaded(latest, variant_name(), version)
    found = Found(build.imported(), "hub", latest)
    cache.remember(ref, latest)
    return found


def _from_cache(repo_id: str, version: int, revision: str | None) -> Found | None:
    with contextlib.suppress(ImportError):  # Without the Hub's client there is no cache either.
        for commit, build in Cache.of(repo_id).whole(_ref(version, revision), version):
            with contextlib.suppress(LoadError):
                return Found(build.imported(), "cache", commit)
    return None


def open_repo(repo_id: str, version: int, revision: str | None, timeout: Timeout, strict: bool) -> Found:
    try:
        return _fetch(repo_id, version, revision, timeout)
    except Exception as error:
        problem = f"{repo_id} at {_ref(version, revision)} could not be had from the Hub: {describe(error)}"
        if strict:
            raise LoadError(f"{problem}. strict=True allows no other copy") from error
    try:
        found = _from_cache(repo_id, version, revision) or open_bundled(version)
    except LoadError as error:
        raise LoadError(f"{problem}. It is not cached, and {error}") from None
    copy = "the cached" if found.source == "cache" else "the bundled"
    warn_of_fallback(f"{problem}. loss-head is using {copy} copy instead, revision {found.revision}")
    return found


def repo_files(repo_id: str, version: int, revision: str | None, timeout: Timeout) -> tuple[Origin, dict[str, bytes]]:
    """Returns the origin and the files of a revision on the Hub, for writing a snapshot.

    It takes the variants for all backends, because the machine that makes a snapshot seldom has the jobs' GPU.
    """
    ref = _ref(version, revision)
    try:
        _require_client()
        cache, download = Cache.of(repo_id), Download(repo_id, timeout)
        with announced(f"fetching {repo_id} from the Hub"):
            commit = download.commit_of(ref)
            variants = download.fetch(commit, [f"torch-{backend}" for backend in packing.BACKENDS], cache.root)
        for variant in variants:
            cache.downloaded(commit, variant, version)
    except Exception as error:
        raise LoadError(f"{repo_id} at {ref} could not be had from the Hub: {describe(error)}") from error
    files = {name: path.read_bytes() for name, path in built_files(cache.repo(commit)).items()}
    return Origin(version, commit, repo_id, None if abbreviates(ref, commit) else ref), files
