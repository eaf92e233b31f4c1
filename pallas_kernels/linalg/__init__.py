"""What all factorisations of small matrices share, and then a folder for each."""
