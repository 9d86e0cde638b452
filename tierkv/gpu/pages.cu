// Copies between an engine's pages and the bytes of records, as a table says.
//
// tierkv/native/page_copy.py describes the table and has the twin of this kernel for the CPU. Neighbouring threads take
// neighbouring words of a record, so that the reads of host memory join into whole packets on the bus. No thread waits
// for another, which lets the tests run this text on a CPU, one thread after the next.

typedef long long i64;
typedef unsigned int u32;  // Divides much faster, and holds any offset in a block, which has 1 GiB at most.

struct Header { i64 is_load, word_bytes, pieces_at, piece_count; };
struct Layer { i64 start, address, page_stride, slice_bytes, run_bytes, axes_at, axis_count; };
struct Piece { i64 layers_at, layer_count, pages_at, page_count, offset, nbytes, address; };
struct alignas(16) Wide { i64 low, high; };

template <typename Word>
__device__ void copy_piece(const i64* table, const Piece piece, const bool is_load) {
    const Layer* layers = reinterpret_cast<const Layer*>(table + piece.layers_at);
    const u32 pages = piece.page_count;
    const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * sizeof(Word);
    const i64 stride = i64(gridDim.x) * blockDim.x * sizeof(Word);
    for (i64 done = first; done < piece.nbytes; done += stride) {
        u32 at = piece.offset + done, low = 0, high = piece.layer_count;
        for (const u32 in_page = at / pages; high - low > 1;) {
            const u32 middle = (low + high) / 2;
            if (layers[middle].start <= in_page) low = middle; else high = middle;
        }
        const Layer layer = layers[low];
        const u32 slice_bytes = layer.slice_bytes, run_bytes = layer.run_bytes;
        at -= u32(layer.start) * pages;
        const u32 slice = at / slice_bytes;
        const i64 page = table[piece.pages_at + slice % pages];
        if (page < 0) continue;
        u32 rest = slice / pages * slice_bytes + at % slice_bytes;
        i64 address = layer.address + page * layer.page_stride + rest % run_bytes;
        rest /= run_bytes;
        for (const i64* axis = table + layer.axes_at; axis < table + layer.axes_at + 2 * layer.axis_count; axis += 2) {
            address += rest % u32(axis[0]) * axis[1];
            rest /= u32(axis[0]);
        }
        Word* in_engine = reinterpret_cast<Word*>(address);
        Word* in_record = reinterpret_cast<Word*>(piece.address + done);
        if (is_load) *in_engine = *in_record; else *in_record = *in_engine;
    }
}

extern "C" __global__ void __launch_bounds__(512) copy_pages(const i64* __restrict__ table) {
    const Header header = *reinterpret_cast<const Header*>(table);
    for (i64 number = blockIdx.y; number < header.piece_count; number += gridDim.y) {
        const Piece piece = reinterpret_cast<const Piece*>(table + header.pieces_at)[number];
        switch (header.word_bytes) {
            case 16: copy_piece<Wide>(table, piece, header.is_load); break;
            case 8: copy_piece<i64>(table, piece, header.is_load); break;
            case 4: copy_piece<u32>(table, piece, header.is_load); break;
            case 2: copy_piece<unsigned short>(table, piece, header.is_load); break;
            default: copy_piece<unsigned char>(table, piece, header.is_load);
        }
    }
}
