//! Values that nobody can guess.

use std::io;

use ring::rand::{SecureRandom, SystemRandom};

pub(crate) fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("the system has no random numbers"))?;
    Ok(bytes)
}

/// 128 random bits, as 32 hexadecimal digits.
pub fn random_secret() -> io::Result<String> {
    random_bytes::<16>().map(hex::encode)
}
