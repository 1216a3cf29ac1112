//! The reader of messages. No message is the beginning of another.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if gpu_mat_message::scan(bytes).is_ok() {
        assert!(gpu_mat_message::scan(&bytes[..bytes.len() - 1]).is_err());
    }
});
