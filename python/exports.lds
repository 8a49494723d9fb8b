{
  /* comm/ucx/worker.cc says why one of UCX's functions is here. */
  global: PyInit__native; ucm_set_global_opts;
  local: *;
};
