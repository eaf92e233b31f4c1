"""What sm_90 adds to a team: TMA copies, barriers in shared memory, and tensor-core products."""
