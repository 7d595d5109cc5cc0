"""Running a traced function again with a change: in a wider type, or keeping tagged values."""
