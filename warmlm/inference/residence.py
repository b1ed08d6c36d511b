from warmlm.inference.device import release_memory as release_memory
