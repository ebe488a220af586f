"""Assignment of shard numbers to stores. Picture ids contain shard numbers, so a number is never reassigned.

The first write through a shard file records the members in every shard's header. Until then the file's order applies.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from smallobjdb.errors import Error
from smallobjdb.shards.shard_file import ShardAddress, get_members_file, read_member_names
from smallobjdb.storage.header import Header

Members = list[list[str]]

# The other settings affect only the processing of new pictures, which uses those of the primary shard.
_SHARED_SETTINGS = ("timezone", "minibofs", "scenes_only")


@dataclass(frozen=True)
class ShardIdentity:
    """The header fields that determine a store's membership."""

    uuid: str
    members: Members
    shared_settings: dict[str, object]
    """The settings that must be equal in all shards."""

    @staticmethod
    def from_header(header: Header) -> ShardIdentity:
        settings = {name: getattr(header.settings, name) for name in _SHARED_SETTINGS}
        return ShardIdentity(header.uuid, header.members, {"model": header.model, **settings})


@dataclass(frozen=True)
class ShardSlot:
    """A shard number and the result of resolving it."""

    address: ShardAddress
    identity: ShardIdentity | None = None
    problem: str | None = None
    """The error message, if the shard is unusable."""
    not_created: bool = False
    """There is no record that the shard has ever existed."""


ProbeResult = Header | str | None
"""A listed store's header, an error message if it is unreachable, or None if it does not exist."""


def assign_shard_numbers(file: Path, probes: dict[ShardAddress, ProbeResult]) -> list[ShardSlot]:
    """Return the slots by shard number. Raise for incompatible stores; missing ones are left to the caller."""
    headers = {address: probe_result for address, probe_result in probes.items() if isinstance(probe_result, Header)}
    identities = {address: ShardIdentity.from_header(header) for address, header in headers.items()}
    by_uuid = _index_by_uuid(identities)
    _require_equal_settings(identities)
    members = _find_longest_member_list(identities)
    member_uuids = {uuid for uuid, _ in members}
    unassigned = [
        candidate for candidate in probes if candidate not in headers or headers[candidate].uuid not in member_uuids
    ]
    slots = []
    for uuid, name in members:
        if uuid in by_uuid:
            slots.append(ShardSlot(by_uuid[uuid], identities[by_uuid[uuid]]))
        elif same_name_addresses := [candidate for candidate in unassigned if candidate.path.name == name]:
            address = min(same_name_addresses, key=lambda candidate: candidate in headers)
            unassigned.remove(address)
            slots.append(ShardSlot(address, problem=_describe_lost_shard(address, probes[address])))
        else:
            problem = f"The shard {name} is part of this archive, but {file} does not list it; put it back."
            slots.append(ShardSlot(ShardAddress(Path(name)), problem=problem))
    recorded_names = [] if members else read_member_names(file)
    # Empty stores go last, so that a lone store keeps its ids and objects wherever new shards are listed.
    for address in sorted(
        unassigned, key=lambda candidate: candidate in headers and not headers[candidate].next_source
    ):
        probe_result = probes[address]
        if isinstance(probe_result, Header):
            slots.append(ShardSlot(address, identities[address]))
        elif probe_result is None and address.path.name in recorded_names:
            advice = f"To start a new archive instead, delete {get_members_file(file)}."
            slots.append(ShardSlot(address, problem=f"{_describe_lost_shard(address, probe_result)} {advice}"))
        else:
            problem = probe_result or f"There is no shard at {address}; if it is a new one, `ingest` makes it."
            slots.append(ShardSlot(address, problem=problem, not_created=probe_result is None))
    return slots


def list_members(slots: list[ShardSlot]) -> Members:
    return [[slot.identity.uuid, slot.address.path.name] for slot in slots if slot.identity]


def _describe_lost_shard(address: ShardAddress, probe_result: ProbeResult) -> str:
    if isinstance(probe_result, Header):
        return f"The shard {address} has been replaced by another store; put the first one back."
    return probe_result or f"The shard {address} has vanished; bring back its disk or worker, or restore it."


def _index_by_uuid(identities: dict[ShardAddress, ShardIdentity]) -> dict[str, ShardAddress]:
    addresses_by_uuid: dict[str, ShardAddress] = {}
    for address, identity in identities.items():
        if (first := addresses_by_uuid.setdefault(identity.uuid, address)) != address:
            raise Error(f"The shards {first} and {address} are one store, or copies of one; list only one of them.")
    return addresses_by_uuid


def _require_equal_settings(identities: dict[ShardAddress, ShardIdentity]) -> None:
    """The error names first the shard that differs from the majority."""
    for setting in ("model", *_SHARED_SETTINGS):
        counts = Counter(identity.shared_settings[setting] for identity in identities.values())
        if len(counts) > 1:
            ranked = sorted(
                identities,
                key=lambda candidate: (
                    not identities[candidate].members,
                    -counts[identities[candidate].shared_settings[setting]],
                ),
            )
            majority_value = identities[ranked[0]].shared_settings[setting]
            outlier = next(
                candidate for candidate in ranked if identities[candidate].shared_settings[setting] != majority_value
            )
            raise Error(
                f"The shard {outlier} has {setting} {identities[outlier].shared_settings[setting]}, "
                f"and {ranked[0]} has {majority_value}; shards must agree on it."
            )


def _find_longest_member_list(identities: dict[ShardAddress, ShardIdentity]) -> Members:
    """An interrupted write may have left some shards with only a prefix of the list."""
    uuids = {address: [uuid for uuid, _ in identity.members] for address, identity in identities.items()}
    if not uuids:
        return []
    longest = max(uuids, key=lambda address: len(uuids[address]))
    for address, member_uuids in uuids.items():
        if member_uuids != uuids[longest][: len(member_uuids)]:
            raise Error(f"The shards {address} and {longest} belong to different archives, which cannot be joined.")
    return identities[longest].members
