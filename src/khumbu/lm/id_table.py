"""A hash table for Numba kernels that assigns consecutive ids to 64-bit keys, in insertion order."""

from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel


class IdTable(NamedTuple):
    """An open-addressing hash table of fixed capacity, from int64 keys to ids."""

    slots: Array
    """`id + 1` for an occupied slot, and 0 for an empty one. The length is a power of two."""
    keys: Array
    """`(capacity,)`: the key of each id."""
    key_count: Array
    """`(1,)`: the number of keys. It is an array so that kernels can update it."""


def make_id_table(capacity: int) -> IdTable:
    """Return an empty table for up to `capacity` keys. Its load factor stays below 2/3."""
    slot_count = 1 << (capacity * 3 // 2 + 1).bit_length()
    return IdTable(
        slots=np.zeros(slot_count, np.int32), keys=np.empty(capacity, np.int64), key_count=np.zeros(1, np.int64)
    )


@compile_kernel
def _find_slot(table: IdTable, key: int) -> int:
    """Return the slot of `key`, or the empty slot for inserting it (multiplicative hashing, linear probing)."""
    product = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    key_hash = (product ^ (product >> np.uint64(32))) >> np.uint64(1)
    slot_mask = len(table.slots) - 1
    slot = int(np.int64(key_hash)) & slot_mask
    while table.slots[slot] and table.keys[table.slots[slot] - 1] != key:
        slot = (slot + 1) & slot_mask
    return slot


@compile_kernel
def find_id(table: IdTable, key: int) -> int:
    """Return the id of `key`, or -1 if it is not in `table`."""
    return table.slots[_find_slot(table, key)] - 1


@compile_kernel
def get_or_add_id(table: IdTable, key: int) -> int:
    """Return the id of `key`, inserting it if it is absent. The caller must ensure that `table` has free capacity."""
    slot = _find_slot(table, key)
    if not table.slots[slot]:
        table.keys[table.key_count[0]] = key
        table.key_count[0] += 1
        table.slots[slot] = table.key_count[0]
    return table.slots[slot] - 1
