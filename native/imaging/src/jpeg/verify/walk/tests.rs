use super::*;
use crate::jpeg::libjpeg;
use crate::{Encoding, Mode};

fn next(seed: &mut u64) -> usize {
    *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    (*seed >> 33) as usize
}

fn picture(seed: &mut u64) -> Vec<u8> {
    let size = [0; 2].map(|_| 1 + next(seed) as u16 % 300);
    let mode = [Mode::Gray, Mode::Rgb, Mode::Rgb][next(seed) % 3];
    let (quality, levels) = ([30, 90, 100][next(seed) % 3], [2, 20, 256][next(seed) % 3]);
    let len = usize::from(size[0]) * usize::from(size[1]) * mode.channels() as usize;
    let pixels: Vec<_> = (0..len).map(|_| (next(seed) % levels) as u8).collect();
    libjpeg::encode(&pixels, size, Encoding { mode, quality, subsample: next(seed) % 2 == 1 })
        .unwrap()
}

#[test]
fn the_quick_proof_changes_no_verdict() {
    let (mut seed, mut refused) = (1, 0);
    for _ in 0..40 {
        let whole = picture(&mut seed);
        let header = Header::parse(&whole).unwrap();
        assert_eq!(walk(&whole, &header, 0).unwrap(), Form::Baseline);
        for _ in 0..25 {
            let (mut bytes, data) = (whole.clone(), header.scan + 10..whole.len() - 2);
            let at = data.start + next(&mut seed) % data.len();
            let end = data.end.min(at + [0, 1, 1, 40][next(&mut seed) % 4]);
            bytes.splice(at..end, (0..next(&mut seed) % 2).map(|_| next(&mut seed) as u8));
            let [quick, exact] = [0, usize::MAX].map(|least| walk(&bytes, &header, least).ok());
            assert_eq!(quick, exact);
            refused += usize::from(exact.is_none());
        }
    }
    assert!((100..900).contains(&refused), "{refused}");
}
