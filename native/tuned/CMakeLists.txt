# The tuned pass. It includes nothing of FlexFlow or Legion, and so compiles in seconds.
add_library(tuned OBJECT
  architecture.cc batch_writer.cc crew.cc device.cc graph_cache.cc model.cc picks.cc shard.cc team.cc
  tuned.cc weights.cc
  attention.cu pick.cu rows.cu)
target_include_directories(tuned SYSTEM PRIVATE ${FF_CUDA_INCLUDES})
