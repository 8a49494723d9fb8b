#ifndef SLUICE_CLI_COMMANDS_H_
#define SLUICE_CLI_COMMANDS_H_

namespace sluice {

// The whole `sluice` command line. Returns the exit code.
int Main(int argc, char** argv);

}  // namespace sluice

#endif  // SLUICE_CLI_COMMANDS_H_
