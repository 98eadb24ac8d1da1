"""State-dict entries that are neither parameters nor buffers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from packmul._native import Error


class ModuleWithEntries(nn.Module):
    """A subclass names its entries in `_entries`, and reads them in `_load_entries`."""

    _version = 1

    def _entries(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_entries(self, state: Mapping[str, Any], prefix: str) -> dict[str, bool]:
        """Loads those that are there. Returns every name, and whether the entry is required."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._entries().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if (version := local_metadata.get("version")) not in (None, self._version):
            raise Error(
                f"load_state_dict: '{prefix.removesuffix('.')}' was saved in version {version!r}, "
                f"and this release of packmul reads version {self._version}."
            )
        # First, since it runs the hooks that may rename keys.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for name, is_required in self._load_entries(state_dict, prefix).items():
            key = prefix + name
            if key in unexpected_keys:
                unexpected_keys.remove(key)
            elif strict and is_required and key not in state_dict:
                missing_keys.append(key)
