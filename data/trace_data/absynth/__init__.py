"""ABSynth: sentences sampled from semantic frames (TRACE, appendix A)."""
