// The entry point of the `sluice` command line.

#ifndef SLUICE_CLI_COMMANDS_H_
#define SLUICE_CLI_COMMANDS_H_

namespace sluice {

// Runs the `sluice` command line, for the built-in models and those given to RegisterModel(), and returns the exit
// code. Main() takes over the process: it starts the same program again for each local rank, and may end the process on
// a failure.
int Main(int argc, char** argv);

}  // namespace sluice

#endif  // SLUICE_CLI_COMMANDS_H_
