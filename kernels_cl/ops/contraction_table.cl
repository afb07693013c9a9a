// A contraction is a stack of matmuls, each of whose dimensions may be several strided axes. So its kernels find an
// element by adding an offset for each dimension, from a table that codegen/contraction.py makes. One dimension
// also has the batch as its outermost axis, which the table leaves out.

enum { GROUPS, ROWS, COLUMNS, INNER };
enum { LEFT, RIGHT, RESULT };

#define HAS_BATCH(dimension) (table[BATCH_DIMENSION] == (dimension))
#define SIZE_OF(dimension) (table[SIZES + (dimension)] * (HAS_BATCH(dimension) ? batch : 1))
#define OFFSETS_OF(dimension, array) (table + table[STARTS + (dimension)] + (array) * table[SIZES + (dimension)])

INLINE int offset_of(GLOBAL const int *table, const int dimension, const int array, const int index)
{
    if (!HAS_BATCH(dimension)) return OFFSETS_OF(dimension, array)[index];
    const int size = table[SIZES + dimension];
    return index / size * table[BATCH_STRIDES + array] + OFFSETS_OF(dimension, array)[index % size];
}
