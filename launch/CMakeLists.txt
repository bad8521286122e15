cmake_minimum_required(VERSION 3.18)
project(hpcenergy C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow)

# A glibc older than 2.34 keeps dlopen and threads in libraries of their own. See hook/glibc_stubs.c.
set(CMAKE_SKIP_RPATH ON)
function(add_old_library name soname)
  add_library(old-${name} SHARED hook/glibc_stubs.c)
  set_target_properties(old-${name} PROPERTIES NO_SONAME ON)
  target_compile_definitions(old-${name} PRIVATE ONLY_${name})
  target_link_options(old-${name} PRIVATE -Wl,-soname,${soname}
    -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/hook/glibc_stubs.map)
endfunction()
add_old_library(dl libdl.so.2)
add_old_library(pthread libpthread.so.0)

add_library(hpcenergy SHARED
  hook/claims.c hook/exec.c hook/follow.c hook/spawn.c interpose/lookup.c
  hook/attach.c hook/labels.c hook/paths.c hook/regions.c
  hook/kokkos.c hook/kokkos_chain.c hook/kokkos_old.c hook/kokkos_sections.c
  hook/nvtx.c hook/nvtx_payloads.c hook/nvtx_schemas.c hook/ranges.c hook/handles.c hook/devices.c
  hook/edges/budget.c hook/edges/captures.c hook/edges/events.c hook/edges/lookups.c hook/edges/trampolines.c
  hook/gpu/find_cupti.c hook/gpu/graphs.c hook/gpu/launches.c hook/gpu/records.c hook/gpu/schedule.c hook/gpu/session.c
  hook/replay/checkpoint.c hook/replay/graphs.c hook/replay/host_memory.c hook/replay/measure.c hook/replay/messages.c
  hook/replay/occasions.c hook/replay/operations.c hook/replay/pause.c hook/replay/plan.c hook/replay/records.c
  hook/replay/renewal.c hook/replay/repeat.c hook/replay/scratch.c hook/replay/tape.c
  common/ask.c common/container.c common/process.c common/variables.c)
# The hook has a thread-exit handler, so it must never be unloaded.
target_link_options(hpcenergy PRIVATE -Wl,-z,nodelete -Wl,-Bsymbolic-functions
  -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/hook/edges/versions.map)
target_compile_definitions(hpcenergy PRIVATE SHARED_HOOK)
target_link_libraries(hpcenergy PRIVATE -Wl,--no-as-needed old-dl old-pthread)

add_library(hpcenergy-interpose SHARED
  interpose/lookup.c interpose/mpi.c interpose/mpi_counts.c interpose/mpi_world.c)
target_link_libraries(hpcenergy-interpose PRIVATE -Wl,--no-as-needed old-dl)

add_library(hpcenergy-roctx SHARED interpose/lookup.c interpose/roctx.c)
target_link_libraries(hpcenergy-roctx PRIVATE -Wl,--no-as-needed old-dl)

add_library(hpcenergy-cuda SHARED interpose/lookup.c interpose/cuda.c)
target_link_libraries(hpcenergy-cuda PRIVATE -Wl,--no-as-needed old-dl)

add_library(hpcenergy-sbatch SHARED interpose/sbatch.c)
target_link_libraries(hpcenergy-sbatch PRIVATE -Wl,--no-as-needed old-dl)

add_library(hpcenergy-drain SHARED drain.c common/process.c)

# Its speed is what gets measured, so it is optimised in every kind of build.
add_library(hpcenergy-roofline SHARED roofline/kernels.c)
target_compile_options(hpcenergy-roofline PRIVATE -O3 -ffp-contract=fast)
install(TARGETS hpcenergy-roofline DESTINATION hpcenergy/_native)

add_executable(hpcenergy-shim
  shim/main.c shim/environment.c shim/identity.c shim/node_folder.c shim/roles.c shim/settings.c
  shim/start_sampler.c common/caller.c common/ask.c common/container.c common/process.c common/variables.c)
add_executable(hpcenergy-keeper shim/keeper.c shim/node_folder.c common/ask.c)
add_executable(hpcenergy-stacks
  stacks/main.c stacks/processes.c stacks/look.c stacks/unwind.c stacks/python.c stacks/binary.c stacks/lines.c
  stacks/output.c common/process.c)
target_link_libraries(hpcenergy-stacks PRIVATE ${CMAKE_DL_LIBS})
add_executable(signal-witness witness.c)

add_executable(command command.c common/caller.c)
set_target_properties(command PROPERTIES OUTPUT_NAME hpcenergy)
if(SKBUILD)
  install(TARGETS command DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  # What docs/site.md gives a site's users: the command in a folder of its own, and regions for their Python.
  install(TARGETS command DESTINATION "${SKBUILD_DATA_DIR}/libexec/hpcenergy")
  install(FILES ../release/modulefile DESTINATION "${SKBUILD_DATA_DIR}/share/hpcenergy")
  install(FILES ../hpcenergy/__init__.py ../hpcenergy/annotate.py ../hpcenergy/errors.py
    DESTINATION "${SKBUILD_DATA_DIR}/share/hpcenergy/python/hpcenergy")
endif()
if(SKBUILD_STATE STREQUAL "wheel")
  file(WRITE "${CMAKE_BINARY_DIR}/commit.txt" "$ENV{HPCENERGY_COMMIT}\n")
  install(FILES "${CMAKE_BINARY_DIR}/commit.txt" DESTINATION hpcenergy/_native)
endif()

install(TARGETS hpcenergy hpcenergy-interpose hpcenergy-roctx hpcenergy-cuda hpcenergy-sbatch hpcenergy-drain
  hpcenergy-shim hpcenergy-keeper hpcenergy-stacks signal-witness
  DESTINATION hpcenergy/_native)
install(DIRECTORY include DESTINATION hpcenergy/_native)
install(DIRECTORY ../slurm/ DESTINATION hpcenergy/_native/templates FILES_MATCHING PATTERN "*.sbatch")
