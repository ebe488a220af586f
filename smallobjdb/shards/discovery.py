"""Discovery of the shards that a shard file lists: probing, creation and change detection."""

from dataclasses import dataclass
from pathlib import Path

from smallobjdb.errors import UnreachableError
from smallobjdb.features.model import Model
from smallobjdb.settings import Settings
from smallobjdb.shards.membership import ProbeResult, ShardIdentity, ShardSlot, assign_shard_numbers
from smallobjdb.shards.protocol import Shard, ShardBackend
from smallobjdb.shards.shard_file import ShardAddress, read_addresses
from smallobjdb.storage.header import Header
from smallobjdb.storage.store import Store


@dataclass(frozen=True)
class Discovery:
    addresses: list[ShardAddress]
    """In the order of the file."""
    slots: list[ShardSlot]
    """By shard number."""
    shards: dict[ShardAddress, Shard]

    @staticmethod
    def discover_shards(file: Path, backend: ShardBackend) -> Discovery:
        addresses = read_addresses(file)
        shards = dict(zip(addresses, backend.open_shards(addresses), strict=True))
        slots = assign_shard_numbers(file, {address: _probe_shard(shard) for address, shard in shards.items()})
        for number, slot in enumerate(slots):
            if slot.identity:
                shards[slot.address].set_shard_number(number)
        return Discovery(addresses, slots, shards)

    @property
    def is_complete(self) -> bool:
        return not any(slot.problem for slot in self.slots)

    def get_shard(self, number: int) -> Shard:
        slot = self.slots[number]
        if slot.problem:
            raise UnreachableError(slot.problem)
        return self.shards[slot.address]

    def is_consistent_with(self, headers: dict[int, Header]) -> bool:
        """Return whether `headers` have the identities and members that were discovered."""
        identities = {number: slot.identity for number, slot in enumerate(self.slots) if slot.identity}
        return identities == {number: ShardIdentity.from_header(header) for number, header in headers.items()}

    def create_missing(self, settings: Settings | None, model: Model | None, wait: float) -> list[str]:
        """Create new shards with the others' settings, unless a shard is lost. Return the created addresses."""
        not_created = [slot.address for slot in self.slots if slot.not_created]
        if not not_created or any(slot.problem and not slot.not_created for slot in self.slots):
            return []
        if existing_slot := next((slot for slot in self.slots if slot.identity), None):
            with self.shards[existing_slot.address].open_reader() as reader:
                settings, model = reader.get_header().settings, reader.get_model()
        arguments = settings or Settings(), model or Model.load_default(), wait
        return [str(address) for address in not_created if self.shards[address].run(Store.create, *arguments)]

    def close(self) -> None:
        for shard in self.shards.values():
            shard.close()


def _probe_shard(shard: Shard) -> ProbeResult:
    try:
        return shard.run(_read_header)
    except UnreachableError as error:
        return str(error)


def _read_header(store: Store) -> Header | None:
    if not store.exists():
        store.directory.reject_foreign_contents()
        return None
    with store.read() as snapshot:
        return snapshot.header
