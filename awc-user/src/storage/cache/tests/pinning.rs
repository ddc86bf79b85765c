//! Pins: overlapping, durable, and refused when they cannot fit.

use super::*;

#[tokio::test]
async fn overlapping_pins_hold_across_a_restart_until_the_last_goes() {
    let fixture = Fixture::holding(4);
    let ((cache, a), objects) = (fixture.open().await, stored::<3>());
    let [left, both, right] = &objects;
    left.read(&a).await;
    a.pin("../left\n", &[**left, **both]).await.unwrap();
    a.pin("right", &[**both, **right, **right]).await.unwrap();
    for object in &objects {
        a.warm(object, || object.fetch()).await.unwrap();
        assert_eq!(object.fetches(), 1);
    }
    close(cache, a).await;

    let (cache, a) = fixture.open().await;
    let pin = |name: &str| Pin {
        name: name.into(),
        size: Usage {
            objects: 2,
            bytes: 2 * BYTES,
        },
    };
    assert_eq!(status(&a).pins, [pin("../left\n"), pin("right")]);
    for seed in 10..20 {
        content(seed).read(&a).await;
    }
    reclaim_all(&cache).await;
    assert_eq!(cache.status().segment(Segment::Pinned).objects, 3);

    assert!(!named(&cache, "b").unpin("right").await.unwrap());
    assert!(a.unpin("right").await.unwrap());
    reclaim_all(&cache).await;
    let is_cached = objects.map(|object| object.segment(&a).is_some());
    assert_eq!(is_cached, [true, true, false]);
}

#[tokio::test]
async fn pins_that_cannot_fit_together_are_refused_before_they_are_fetched() {
    let fixture = Fixture::holding(3);
    let (cache, a) = fixture.open().await;
    let b = named(&cache, "b");
    let objects = stored::<3>().map(|stored| stored.object);
    a.pin("base", &objects[..2]).await.unwrap();
    a.pin("again", &objects[..2]).await.unwrap();
    let refused = b.pin("base", &objects[..2]).await.unwrap_err();
    let limit = refused.limit().unwrap();
    assert_eq!(limit.key, "cache.max_bytes");
    assert_eq!(limit.value, fixture.settings.max_bytes);
    assert!(limit.observed >= 4 * BYTES && status(&b).pins.is_empty());

    cache.set_pressure(Pressure::normal(u64::MAX / 2));
    let refused = b.pin("base", &objects[..1]).await.unwrap_err();
    assert_eq!(refused.limit().unwrap().key, "cache.min_free_bytes");
}

#[tokio::test]
async fn a_damaged_pin_holds_nothing_and_spoils_no_other() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [one, two]) = (fixture.open().await, stored());
    a.pin("sound", &[*one]).await.unwrap();
    a.pin("damaged", &[*two]).await.unwrap();
    let name = blake3::hash(b"damaged").to_string();
    let path = fixture.dir.join("pins/a").join(name);
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &whole[..at]] {
            fs::write(&path, damaged).unwrap();
            DiskWriter::of(&cache.shared).load_pins(&a.tenant).unwrap();
            let names = status(&a).pins.into_iter().map(|pin| pin.name);
            assert_eq!(Vec::from_iter(names), ["sound"]);
        }
    }
    assert!(a.unpin("damaged").await.unwrap());
}
