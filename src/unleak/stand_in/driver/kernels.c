/* Kernels, which are accepted and never run. */

#include "stand_in.h"

/* Libraries register theirs as they load, which does not start CUDA. */
void **__cudaRegisterFatBinary(void) { static void *handle; return &handle; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
int __cudaInitModule(void) { return 1; }
int __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }
int __cudaGetKernel(void **kernel, void *function) { *kernel = function; return 0; }

DOES(cudaFuncGetAttributes, (char *about),
     memset(about, 0, 144); memcpy(about + 24, (int[]){1024 /* threads */, 32 /* registers */, 80, 80 /* sm_80 */}, 16))
DOES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int *count), *count = 2)
DOES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *count), *count = 2)
CREATES(cuModuleLoadData) CREATES(cuModuleGetFunction)
IDLE(__cudaLaunchKernel) IDLE(cudaLaunchKernel) IDLE(cudaLaunchKernelExC) IDLE(cudaLaunchCooperativeKernel)
IDLE(cuLaunchKernel) IDLE(cudaFuncSetAttribute)
