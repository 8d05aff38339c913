/* NCCL, for a group of one rank. */

#include "stand_in.h"

static void transfer(char *to, char *from, size_t count, int type) {
    static const char sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}; /* in the order of ncclDataType_t */
    copy(to, from, count * sizes[type]);
}
#define TRANSFERS(name) DOES(name, (char *from, char *to, size_t count, int type), transfer(to, from, count, type))

DOES(ncclGetUniqueId, (char *id), memset(id, 1, 128))
DOES(ncclCommGetAsyncError, (void *group, int *error), *error = 0)
CREATES(ncclCommInitRank) CREATES(ncclCommInitRankConfig)
TRANSFERS(ncclAllReduce) TRANSFERS(ncclAllGather) TRANSFERS(ncclReduce) TRANSFERS(ncclReduceScatter)
TRANSFERS(ncclBroadcast) IDLE(ncclBcast)
IDLE(ncclCommFinalize) IDLE(ncclCommDestroy) IDLE(ncclCommAbort) IDLE(ncclGroupStart) IDLE(ncclGroupEnd)
