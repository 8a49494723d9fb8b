#ifndef SLUICE_CLI_COMMANDS_H_
#define SLUICE_CLI_COMMANDS_H_

namespace sluice {

// The whole `sluice` command line, for the built-in models and those given to RegisterModel(). Returns the exit code.
// It takes over the process: it starts the same program again for each local rank, and may end it on a failure.
int Main(int argc, char** argv);

}  // namespace sluice

#endif  // SLUICE_CLI_COMMANDS_H_
