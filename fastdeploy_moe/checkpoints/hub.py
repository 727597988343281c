"""A model's files on the Hugging Face Hub, all from one commit, each fetched when it is needed."""

from __future__ import annotations

import functools
import logging
from pathlib import Path


def _download(model_id: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and a folder does not need it

    # The client logs each request at INFO, which importing Paddle can turn on for everybody.
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("httpx", "httpx2"))}
    try:
        for logger, level in loggers.items():
            logger.setLevel(level or logging.WARNING)
        return Path(hf_hub_download(model_id, file, revision=revision))
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


class HubModel:
    """Resolves the revision. After that, files that are in the cache cost no request."""

    def __init__(self, model_id: str, revision: str | None) -> None:
        from huggingface_hub import errors

        self._model_id = model_id
        self._absent: set[str] = set()
        no_folder = f"{model_id} is not a folder in {Path.cwd()}, and as a Hugging Face model id"
        try:
            config = _download(model_id, "config.json", revision)
        except errors.LocalEntryNotFoundError as error:
            raise FileNotFoundError(
                f"{no_folder} it is not in the cache, and the Hub did not supply it"
            ) from error
        except errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"{model_id} has no config.json") from error
        except (errors.HFValidationError, errors.HfHubHTTPError) as error:
            raise FileNotFoundError(f"{no_folder}: {error}") from error
        self._commit = config.parent.name  # the cache names a snapshot's folder so

    def find(self, *files: str) -> Path | None:
        """The first of these that the model has."""
        from huggingface_hub import _CACHED_NO_EXIST, errors, try_to_load_from_cache

        unreachable = None
        for index, file in enumerate(files):
            cached = try_to_load_from_cache(self._model_id, file, revision=self._commit)
            if file in self._absent or cached is _CACHED_NO_EXIST:
                continue
            try:
                path = _download(self._model_id, file, self._commit)
            except errors.LocalEntryNotFoundError as error:
                unreachable = error  # Offline, an absent file looks like one that is not cached.
            except errors.EntryNotFoundError:
                self._absent.add(file)
            else:
                self._absent.update(files[:index])
                return path
        if unreachable:
            raise FileNotFoundError(
                f"the cache has no {' or '.join(files)} of {self._model_id}, "
                "and the Hub did not supply it"
            ) from unreachable
        return None


@functools.cache
def hub_model(model_id: str, revision: str | None) -> HubModel:
    """One for each process, so that no two layers come from different commits."""
    return HubModel(model_id, revision)
