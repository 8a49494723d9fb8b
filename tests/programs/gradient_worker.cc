// Usage: gradient_worker CONFIG [OVERRIDE...], once for each rank, with the variables that `sluice worker` takes.
// Runs the job's first batch and writes its gradients to gradients.safetensors in the output folder.
#include "sluice/tests/programs/job_worker.h"

int main(int argc, char** argv) { return sluice::RunJobWorker({argv + 1, argv + argc}, sluice::WriteGradients); }
