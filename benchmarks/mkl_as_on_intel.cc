// Preloaded into a peer, this makes MKL use its kernels for Intel's processors on AMD's too, where they are often
// faster.

extern "C" int mkl_serv_intel_cpu_true() { return 1; }
extern "C" int mkl_serv_get_cpu_true() { return 1; }
