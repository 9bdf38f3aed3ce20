//! A stopped replica's files: what they say, and recovery from them alone.
