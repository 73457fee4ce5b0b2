use std::fs;

use serde_json::{Value, json};

use crate::{assert_mentions, horovod};

/// The ConfigMap and the job of a dry run in a folder with these files.
fn dry_run(files: &[(&str, &[u8])], arguments: &str) -> Result<(Value, Value), String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }
    let arguments = format!("run --dry-run --image net {arguments}");
    let (objects, _) = horovod(folder.path(), &arguments.split(' ').collect::<Vec<_>>(), b"")?;
    Ok((objects[0].clone(), objects[1].clone()))
}

fn trainer(job: &Value) -> &Value {
    &job["spec"]["template"]["spec"]["containers"][0]
}

#[test]
fn flags_become_the_spec_and_arguments_stay_text() {
    let flags = "My_Net.py -n ml --min-replicas 2 --max-replicas 8 --gpus 4 --memory 16Gi -e A=$(B) -e FROM_HERE \
                 --volume sets:/data --scheduler kueue --queue team -- --out $(HOME) $$";
    let (map, job) = dry_run(&[("My_Net.py", b"pass\n")], flags).unwrap();
    assert_eq!(
        (&job["metadata"], &map["metadata"]["namespace"]),
        (&json!({"name": "my-net", "namespace": "ml"}), &json!("ml"))
    );
    let spec = &job["spec"];
    assert_eq!(json!([spec["replicas"], spec["minReplicas"], spec["maxReplicas"]]), json!([2, 2, 8]));
    assert_eq!(
        json!([spec["scheduling"]["scheduler"], spec["scheduling"]["queue"]]),
        json!(["Kueue", "team"])
    );
    let expected = json!({
        "name": "train", "image": "net", "workingDir": "/code",
        "command": ["python", "/code/My_Net.py", "--out", "$$(HOME)", "$$$$"],
        "env": [{"name": "A", "value": "$$(B)"}, {"name": "FROM_HERE", "value": "yes"}],
        "resources": {"requests": {"memory": "16Gi"}, "limits": {"memory": "16Gi", "nvidia.com/gpu": 4}},
        "volumeMounts": [
            {"name": "work", "mountPath": "/code"},
            {"name": "code", "mountPath": "/code/My_Net.py", "subPath": "My_Net.py"},
            {"name": "claim-0", "mountPath": "/data"},
        ],
    });
    assert_eq!(trainer(&job), &expected);
}

#[test]
fn included_files_keep_their_bytes_and_their_place_beside_the_script() {
    let files: [(_, &[u8]); _] = [
        ("src/a.py", b""),
        ("src/lib/deep/b c.py", b" x\r\n\n"),
        ("src/lib/__pycache__/b.pyc", b""),
        ("src/.env", b""),
        ("weights.bin", b"\xff\0"),
    ];
    let (map, job) =
        dry_run(&files, "src/a.py --include src --include src/lib/deep --include weights.bin").unwrap();
    let items = job["spec"]["template"]["spec"]["volumes"][1]["configMap"]["items"].as_array().unwrap();
    let content = |key: &str| [&map["data"][key], &map["binaryData"][key]];
    let sent: Value =
        items.iter().map(|item| json!([item["path"], content(item["key"].as_str().unwrap())])).collect();
    assert_eq!(
        sent,
        json!([
            ["a.py", ["", null]],
            ["lib/deep/b c.py", [" x\r\n\n", null]],
            ["weights.bin", [null, "/wA="]]
        ])
    );
}

#[test]
fn a_shell_script_from_windows_runs_by_its_first_line() {
    let (map, job) = dry_run(&[("go.sh", "\u{feff}#!/bin/bash\r\ntrue\r\n".as_bytes())], "go.sh").unwrap();
    assert_eq!(map["data"], json!({"0-go.sh": "#!/bin/bash\ntrue\n"}));
    assert_eq!(trainer(&job)["command"], json!(["/code/go.sh"]));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let large = vec![b'#'; 1 << 20];
    let files: [(_, &[u8]); _] =
        [("a/t.py", b"1"), ("b/t.py", b"2"), ("large.py", &large), ("n.ipynb", b"{}")];
    assert!(dry_run(&files, "large.py").is_ok());
    for (arguments, cause) in [
        ("large.py --include b", "over the limit of 1 MiB"),
        ("absent.py", "cannot read absent.py"),
        ("a", "is a folder"),
        ("n.ipynb", "--interpreter"),
        ("a/t.py --include b/t.py", "would both be /code/t.py"),
        ("a/t.py --name My.Job", "Try my-job."),
        ("a/t.py --min-replicas 3 --max-replicas 2", "greater than --max-replicas"),
        ("a/t.py --replicas 1 --min-replicas 2", "is not between"),
        ("a/t.py --replicas 5000", "spec.replicas must be at most 4096"),
        ("a/t.py --backoff-limit 3000000000", "spec.backoffLimit must be at most"),
        ("a/t.py --scheduler kueue", "KAI and Kueue need a queue"),
        ("a/t.py --scheduler default --queue q", "only Volcano, KAI and Kueue have queues"),
        ("/dev/zero", "is not a regular file"),
        ("a/t.py --memory 16GB", "such as 4, 500m or 16Gi"),
        ("a/t.py --volume ./data:/data", "a claim's name"),
        ("a/t.py -e UNSET", "not found"),
    ] {
        assert_mentions(&dry_run(&files, arguments).unwrap_err(), cause);
    }
}
