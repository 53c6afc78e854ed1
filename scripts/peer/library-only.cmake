# The Python binding turns on llama.cpp's library for command-line tools, and never calls it.
set(LLAMA_BUILD_COMMON OFF)
