# The Python glue, and the layout of flexspec_native. By the time this runs, wheels/backend.py has
# built the engine from native/CMakeLists.txt, inside the build cache.
cmake_minimum_required(VERSION 3.27)
project(flexspec LANGUAGES CXX)

if(NOT EXISTS "${FLEXSPEC_ENGINE_DIR}/libflexspec_engine.so")
  message(FATAL_ERROR "Build with pip: pip install . --config-settings=cuda_arch=89")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_engine NO_EXTRAS native/bindings.cc)
target_compile_features(_engine PRIVATE cxx_std_17)
target_link_libraries(_engine PRIVATE "${FLEXSPEC_ENGINE_DIR}/libflexspec_engine.so")
set_target_properties(_engine PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS _engine LIBRARY DESTINATION flexspec_native)
install(DIRECTORY "${FLEXSPEC_ENGINE_DIR}/" DESTINATION flexspec_native USE_SOURCE_PERMISSIONS)
install(FILES "${FLEXSPEC_PYBIND11_LICENSE}" DESTINATION flexspec_native/licenses RENAME pybind11.txt)
