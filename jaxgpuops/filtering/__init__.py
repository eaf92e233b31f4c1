"""Internal: filtering with one filter. The public names are in `jaxgpuops`."""

# It attaches itself to the correlation primitive.
from jaxgpuops.filtering import loops  # noqa: F401
