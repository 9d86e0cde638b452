"""Copies between an engine's pages and the bytes of records, as a table says. `gpu/pages.cu` does so on a GPU.

A table is an array of 64-bit numbers. Sizes are in bytes, and a name that ends in `_at` is an index of the table.

| Row | Numbers |
|---|---|
| The header | is_load, word_bytes, pieces_at, piece_count |
| A layer | start, address, page_stride, slice_bytes, run_bytes, axes_at, axis_count |
| An axis of a page | length, stride |
| A piece | layers_at, layer_count, pages_at, page_count, offset, nbytes, address |

A record has one layer after another, and a layer's `start` counts one page of each layer before it. A slice is a page's
last two dimensions. A layer's part of a record has the first slice of each of the block's pages, then the second of
each, and so on. In the engine's memory a page is made of contiguous runs, which its axes place, the fastest first.
A piece is some of a record's bytes, from `offset` on, and where they lie. A page numbered -1 is passed over.
"""

from tierkv.native.jit import Numbers, compiled, memmove

HEADER, LAYER, PIECE = 4, 7, 7  # The lengths of the rows.


@compiled
def copy_pages(table: Numbers) -> None:
    for row in range(table[2], table[2] + table[3] * PIECE, PIECE):
        layers_at, layer_count, pages_at, pages, offset, nbytes, in_record = table[row : row + PIECE]
        layer, last, done = layers_at, layers_at + (layer_count - 1) * LAYER, 0
        while done < nbytes:
            while layer < last and table[layer + LAYER] * pages <= offset + done:
                layer += LAYER
            slice_bytes, run_bytes, axes_at = table[layer + 3], table[layer + 4], table[layer + 5]
            number, in_slice = divmod(offset + done - table[layer] * pages, slice_bytes)
            rest, in_run = divmod(number // pages * slice_bytes + in_slice, run_bytes)
            size = min(slice_bytes - in_slice, run_bytes - in_run, nbytes - done)
            page = table[pages_at + number % pages]
            if page >= 0:
                in_engine = table[layer + 1] + page * table[layer + 2] + in_run
                for axis in range(axes_at, axes_at + 2 * table[layer + 6], 2):
                    rest, index = divmod(rest, table[axis])
                    in_engine += index * table[axis + 1]
                if table[0]:
                    memmove(in_engine, in_record + done, size)
                else:
                    memmove(in_record + done, in_engine, size)
            done += size
