/* cuBLAS, which computes nothing. PyTorch allocates its workspaces itself. */

#include "stand_in.h"

CREATES(cublasCreate_v2) CREATES(cublasLtMatmulDescCreate) CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)
DOES(cublasGetMathMode, (void *handle, int *mode), *mode = 0)
DOES(cublasGetPointerMode_v2, (void *handle, int *mode), *mode = 0)
DOES(cublasLtMatmulAlgoGetHeuristic,
     (void *handle, void *operation, void *a, void *b, void *c, void *d, void *wish, int asked, void *results,
      int *count),
     *count = 1)
IDLE(cublasDestroy_v2) IDLE(cublasSetStream_v2) IDLE(cublasSetWorkspace_v2) IDLE(cublasSetMathMode)
IDLE(cublasSetPointerMode_v2) IDLE(cublasGemmEx) IDLE(cublasSgemmEx) IDLE(cublasGemmStridedBatchedEx) IDLE(cublasDotEx)
IDLE(cublasSgemm_v2) IDLE(cublasSgemv_v2) IDLE(cublasSdot_v2) IDLE(cublasSgemmStridedBatched)
IDLE(cublasDgemm_v2) IDLE(cublasDgemv_v2) IDLE(cublasDdot_v2) IDLE(cublasDgemmStridedBatched)
IDLE(cublasLtMatmul) IDLE(cublasLtMatmulDescSetAttribute) IDLE(cublasLtMatmulDescDestroy)
IDLE(cublasLtMatmulPreferenceSetAttribute) IDLE(cublasLtMatmulPreferenceDestroy)
IDLE(cublasLtMatrixLayoutSetAttribute) IDLE(cublasLtMatrixLayoutDestroy)
