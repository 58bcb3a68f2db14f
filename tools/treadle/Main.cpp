// The command lives in the library, so that LLVM is linked once and Python can offer it too.
#include "treadle/jit.h"

int main(int argc, char **argv) { return treadle::runCommandLine(argc, argv); }
