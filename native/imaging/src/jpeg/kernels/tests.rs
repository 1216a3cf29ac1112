//! The kernels' code, run on the CPU, against libjpeg.

use bytemuck::Zeroable;
use fastrand::Rng;
use jpeg_encoder::{ColorType, Encoder, SamplingFactor};

use super::layout::Table;
use super::{Fault, Source, cpu};
use crate::jpeg::fuzz::{NODE, compare, fuzz, open};
use crate::jpeg::verify::Code;
use crate::orientation::Orientation;
use crate::picture::Mode;

const DECODED: Option<Result<(), Fault>> = Some(Ok(()));

/// Smooth shades with edges, and this much noise.
fn encode(
    rng: &mut Rng,
    [width, height]: [u16; 2],
    colour: ColorType,
    noise: u8,
    set: impl FnOnce(&mut Encoder<&mut Vec<u8>>),
) -> Vec<u8> {
    let channels = match colour {
        ColorType::Luma => 1,
        ColorType::Rgb => 3,
        _ => 4,
    };
    let level = |at: usize| {
        let (pixel, channel) = (at / channels, at % channels);
        let (x, y) = (pixel % usize::from(width), pixel / usize::from(width));
        ((x * (channel + 1) + y * (4 - channel)) as u8).wrapping_add(rng.u8(..=noise))
    };
    let pixels: Vec<_> =
        (0..usize::from(width) * usize::from(height) * channels).map(level).collect();
    let mut bytes = Vec::new();
    let mut encoder = Encoder::new(&mut bytes, 85);
    set(&mut encoder);
    encoder.encode(&pixels, width, height, colour).unwrap();
    bytes
}

/// Any kind of file, and whether it is one sequential scan.
fn any_file(rng: &mut Rng, most_side: u16) -> (Vec<u8>, bool) {
    use {ColorType::*, SamplingFactor::*};
    let size =
        [(); 2].map(|()| if rng.u8(..4) == 0 { rng.u16(1..=9) } else { rng.u16(1..=most_side) });
    let colour = [Rgb, Rgb, Rgb, Luma, Cmyk, CmykAsYcck][rng.usize(..6)];
    let sampling = [F_1_1, F_2_1, F_1_2, F_2_2, F_2_2, F_4_1, F_4_2, F_1_4][rng.usize(..8)];
    let (interval, progressive) = ([0, 0, 1, 3, 50][rng.usize(..5)], rng.u8(..5) == 0);
    let (quality, noise, optimise) =
        (rng.u8(10..=100), [0, 10, 255][rng.usize(..3)], rng.u8(..4) == 0);
    // The encoder's optimised tables can lack a code that a restart needs.
    let optimise = optimise && interval == 0;
    let bytes = encode(rng, size, colour, noise, |it| {
        it.set_quality(quality);
        it.set_sampling_factor(sampling);
        it.set_restart_interval(interval);
        it.set_progressive(progressive);
        it.set_optimized_huffman_tables(optimise);
    });
    // The encoder gives each component a scan of its own in these cases.
    let is_split = optimise || matches!(sampling, F_4_1 | F_4_2 | F_1_4);
    (bytes, !progressive && (colour == Luma || !is_split))
}

#[test]
fn any_file_gives_libjpegs_pixels_in_any_mode_orientation_and_window() {
    let (mut rng, mut counts) = (Rng::with_seed(1), [0; 2]);
    for _ in 0..600 {
        let (bytes, is_one_scan) = any_file(&mut rng, 200);
        let mode = [Mode::Rgb, Mode::Bgr, Mode::Gray][rng.usize(..3)];
        let window = rng.bool().then(|| [..100, ..100, ..220, ..220].map(|range| rng.u32(range)));
        let file = open(&bytes).unwrap();
        let outcomes = compare(&file, mode, Orientation(rng.u8(1..=8)), window);
        if outcomes[1].is_some() {
            assert_eq!(outcomes, [DECODED.filter(|_| is_one_scan), DECODED]);
            counts[usize::from(is_one_scan)] += 1;
        }
    }
    assert!(counts.iter().all(|&count| count > 150), "{counts:?}");
}

#[test]
fn large_files_are_synchronised_across_groups_of_lanes() {
    let mut rng = Rng::with_seed(2);
    for (noise, quality, interval) in [(0, 30, 0), (30, 90, 0), (30, 90, 700), (255, 95, 0)] {
        let bytes = encode(&mut rng, [1400, 1000], ColorType::Rgb, noise, |it| {
            it.set_quality(quality);
            it.set_restart_interval(interval);
        });
        assert!(bytes.len() > 40_000);
        assert_eq!(
            compare(&open(&bytes).unwrap(), Mode::Rgb, Orientation::UPRIGHT, None),
            [DECODED; 2]
        );
    }
}

#[test]
fn a_stream_that_never_falls_into_step_is_given_up_and_read_by_libjpeg() {
    let mut bytes = Vec::new();
    let mut encoder = Encoder::new(&mut bytes, 90);
    encoder.set_optimized_huffman_tables(true);
    // After the first block, each is two codes of one bit. The first puts them at odd places.
    encoder.encode(&vec![130; 3000 * 3000], 3000, 3000, ColorType::Luma).unwrap();
    let outcomes = compare(&open(&bytes).unwrap(), Mode::Gray, Orientation::UPRIGHT, None);
    assert_eq!(outcomes, [Some(Err(Fault::Unsynchronised)), DECODED]);
}

#[test]
fn the_long_codes_of_any_table_fit() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..20_000 {
        let mut lengths: Vec<_> = (0..256).map(|_| rng.u8(11..=16)).collect();
        lengths[..rng.usize(..250)].fill(rng.u8(11..=16));
        lengths.sort();
        let code = |next: &mut u16, len: u8| {
            let bits = std::mem::replace(next, *next + (1 << (16 - len)));
            Some(Code { bits, len, symbol: 1 })
        };
        Table::zeroed().fill(&lengths.into_iter().scan(0, code).collect::<Vec<_>>(), false);
    }
}

#[test]
fn a_picture_does_not_depend_on_the_others_in_its_batch() {
    let mut rng = Rng::with_seed(3);
    let mut source = || {
        let (mut bytes, _) = any_file(&mut rng, 150);
        if rng.u8(..4) == 0 {
            bytes.truncate(bytes.len() - 10);
        }
        let file = open(&bytes)?;
        Source::coded(&file).or_else(|_| Source::read(&NODE, &file)).ok()
    };
    let sources: Vec<_> = (0..80).filter_map(|_| source()).collect();
    let wanted: Vec<_> =
        sources.iter().map(|it| (it, Mode::Rgb, Orientation::UPRIGHT, None)).collect();
    let together = cpu::decode(&wanted);
    assert!(together.iter().any(Result::is_err) && together.iter().any(Result::is_ok));
    assert!(together.into_iter().eq(wanted.chunks(1).flat_map(cpu::decode)));
}

#[test]
fn a_file_that_is_cut_anywhere_in_its_data_is_found_damaged() {
    let mut rng = Rng::with_seed(4);
    for interval in [0, 7] {
        let bytes =
            encode(&mut rng, [64, 48], ColorType::Rgb, 60, |it| it.set_restart_interval(interval));
        for len in bytes.len() - 900..bytes.len() - 3 {
            let [outcome, _] = compare(
                &open(&bytes[..len]).unwrap(),
                Mode::Rgb,
                Orientation::UPRIGHT,
                Some([0, 0, 1, 1]),
            );
            assert_eq!(outcome, Some(Err(Fault::Damaged)), "at {len} of {}", bytes.len());
        }
    }
}

#[test]
fn a_mutated_file_is_refused_or_gives_the_cpus_pixels() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..4_000 {
        let (mut bytes, _) = any_file(&mut rng, 40);
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = if rng.bool() { rng.u8(..) } else { bytes[at] ^ 1 << rng.u8(..8) };
        }
        fuzz(&bytes);
    }
}
