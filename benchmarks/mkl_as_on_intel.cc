// Preloaded into a peer, this makes MKL use its kernels for Intel's processors on AMD's too, where they are often
// faster.

extern "C" int mkl_serv_intel_cpu_true() { return 1; }

// From its release 2025 on, MKL asks for the address of the function above.
extern "C" decltype(&mkl_serv_intel_cpu_true) mkl_serv_get_cpu_true() { return &mkl_serv_intel_cpu_true; }
