/* Streams, events and graphs. All work is done at once, so there is nothing to wait for. */

#include "stand_in.h"

enum { NOT_CAPTURING, CAPTURING, SPOILED };

static void *capturing; /* the stream, of which there is at most one */
static int capture_error;
static uintptr_t captures;

/* Waiting for a stream spoils its capture. */
static int wait_for(void *stream) {
    if (!capturing || stream != capturing) return 0;
    capture_error = CAPTURE_SPOILED;
    return fail(ILLEGAL_IN_CAPTURE);
}

static int capture_status(void *stream) {
    if (!capturing || stream != capturing) return NOT_CAPTURING;
    return capture_error ? SPOILED : CAPTURING;
}

DOES(cudaStreamSynchronize, (void *stream), return wait_for(stream))
DOES(cudaStreamQuery, (void *stream), return wait_for(stream))
DOES(cudaDeviceSynchronize, (void), start_context(current); return wait_for(capturing))
DOES(cudaStreamBeginCapture, (void *stream), capturing = stream; capture_error = 0; captures++)
DOES(cudaStreamEndCapture, (void *stream, void **graph),
     capturing = NULL; *graph = (void *)captures; if (capture_error) return fail(capture_error))
DOES(cudaStreamIsCapturing, (void *stream, int *status), *status = capture_status(stream))
DOES(cudaStreamGetCaptureInfo, (void *stream, int *status, uint64_t *id, void **graph),
     *status = capture_status(stream); if (id) *id = captures; if (graph) *graph = (void *)captures)
DOES(cudaGraphGetNodes, (void *graph, void *nodes, size_t *count), *count = 1)
DOES(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), *least = 0; *greatest = -5)
DOES(cudaStreamGetPriority, (void *stream, int *priority), *priority = 0)
DOES(cudaEventElapsedTime, (float *milliseconds), *milliseconds = 1)
DOES(cudaLaunchHostFunc, (void *stream, void (*function)(void *), void *data), function(data))
CREATES(cudaStreamCreate) CREATES(cudaStreamCreateWithFlags) CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate) CREATES(cudaEventCreateWithFlags) CREATES(cudaGraphInstantiateWithFlags)
IDLE(cudaStreamDestroy) IDLE(cudaStreamWaitEvent) IDLE(cudaThreadExchangeStreamCaptureMode)
IDLE(cudaEventRecord) IDLE(cudaEventRecordWithFlags) IDLE(cudaEventQuery) IDLE(cudaEventSynchronize)
IDLE(cudaEventDestroy) IDLE(cudaGraphLaunch) IDLE(cudaGraphDestroy) IDLE(cudaGraphExecDestroy)
