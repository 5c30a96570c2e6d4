"""Gathering and scatter-adding rows by index, in a batch of tables (B, R, D)."""

from optim.runtime import Array, namespace


def take_rows(out: Array, table: Array, indices: Array) -> None:
    xp = namespace(table)
    if row_count := table.shape[1]:
        clipped = indices.clip(0, row_count - 1)
        out[...] = xp.where(
            (clipped == indices)[:, None], table[:, clipped], xp.zeros((), table.dtype)
        )
    else:
        out.fill(0)


def add_rows(table: Array, indices: Array, rows: Array, scale: float, skipped_row: int) -> None:
    is_valid = (indices >= 0) & (indices < table.shape[1]) & (indices != skipped_row)
    terms = scale * rows.swapaxes(0, 1)[is_valid]
    namespace(table).add.at(table.swapaxes(0, 1), indices[is_valid], terms)
