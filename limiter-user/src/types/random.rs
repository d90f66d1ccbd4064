//! Secrets from the kernel.

pub fn secret() -> [u64; 2] {
    let mut secret = [0; 2];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut secret);
    rustix::rand::getrandom(bytes, rustix::rand::GetRandomFlags::empty()).expect("Linux has had getrandom since 3.17");
    secret
}
