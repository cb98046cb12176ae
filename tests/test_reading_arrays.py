import json
import os
import struct
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from conftest import channels

from doqjax import read_states
from doqjax.cli import main
from doqjax.files.safety import replacing

H, SNR = channels(30, 2, 4), np.arange(0, 30, 5.0)
SAVED_BY_MATLAB = Path(scipy.io.__file__).parent / "matlab/tests/data"


def cell(items, shape=(1, -1)):
    array = np.empty(len(items), object)
    for at, item in enumerate(items):
        array[at] = item
    return array.reshape(shape)


@pytest.fixture(params=["v5", "compressed", "v7.3"])
def mat(request, tmp_path):
    def save(**variables):
        (path := tmp_path / "m.mat").unlink(missing_ok=True)
        if request.param == "v7.3":
            hdf5storage.savemat(str(path), variables, store_python_metadata=False)
        else:
            scipy.io.savemat(path, variables, do_compression=request.param == "compressed")
        return path

    return save


def test_structs_and_cells(mat):
    np.testing.assert_array_equal(read_states(mat(run={"data": {"H": H}, "snr": 3.0, "note": "office"})), H)
    np.testing.assert_array_equal(read_states(mat(run={"H": H, "snr": SNR}), variable="run.H"), H)
    np.testing.assert_array_equal(read_states(mat(H=cell(H), names=cell(["ab", "cde"]))), H)
    np.testing.assert_array_equal(read_states(mat(H=cell(H[:, :1], (-1, 1)))), H[:, 0])
    np.testing.assert_array_equal(read_states(mat(H=cell(H, (5, 6))), sample_axis=(0, 1)), H)
    np.testing.assert_array_equal(read_states(mat(runs=cell([{"H": h} for h in H]))), H)
    np.testing.assert_array_equal(read_states(mat(runs=np.rec.fromarrays([cell(H)], names="H")), variable="runs/H"), H)
    np.testing.assert_array_equal(read_states(mat(both=cell([SNR, H])), variable="both{2}"), H)


@pytest.mark.parametrize("channels", [cell(H), cell([H, H[:5]]), {"H": H}])
def test_a_vector_of_settings_is_not_the_only_array(mat, channels):
    with pytest.raises(ValueError, match="data.*snr.*variable="):
        read_states(mat(data=channels, snr=SNR))


def test_nesting_past_the_limit_is_refused(mat):
    value = H
    for _ in range(40):
        value = {"inner": value}
    with pytest.raises(ValueError, match="nest more than"):
        read_states(mat(outer=value))


def test_cells_that_share_their_contents_do_not_unfold(tmp_path):
    with h5py.File(tmp_path / "m.mat", "w") as file:
        inner = file.create_dataset("#refs#/0", data=SNR)
        for name in [*(f"#refs#/{level}" for level in range(1, 30)), "outer"]:
            inner = file.create_dataset(name, data=[[inner.ref] * 4], dtype=h5py.ref_dtype)
            inner.attrs["MATLAB_class"] = np.bytes_("cell")
    with pytest.raises(ValueError, match="one struct or cell twice"):
        read_states(tmp_path / "m.mat")


def element(kind, data):
    return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)


def matrix(flags, shape, name, *parts):
    head = element(6, struct.pack("<II", flags, 0)) + element(5, struct.pack("<2i", *shape)) + element(1, name)
    return element(14, head + b"".join(parts))


def with_elements(path, variables, *elements):
    scipy.io.savemat(path, variables)
    path.write_bytes(path.read_bytes() + b"".join(elements))
    return path


def with_object(path, version, kind):
    handle = np.array([[0xDD000000, 2, 1, 1, 1, 1]], "<u4")
    if version == "v7.3":
        hdf5storage.savemat(str(path), {"H": H}, store_python_metadata=False)
        with h5py.File(path, "a") as file:
            file.create_dataset("T", data=handle).attrs["MATLAB_class"] = np.bytes_(kind)
            file["#subsystem#/MCOS"] = np.ones(64)
        return path
    names = b"".join(element(1, name) for name in (b"T", b"MCOS", kind.encode()))
    body = element(6, struct.pack("<II", 17, 0)) + names + matrix(13, (6, 1), b"", element(6, handle.tobytes()))
    return with_elements(path, {"H": H}, element(14, body), matrix(9, (1, 64), b"", element(2, bytes(64))))


@pytest.mark.parametrize("version", ["v5", "v7.3"])
def test_objects_neither_pass_for_numbers_nor_block_them(tmp_path, version):
    np.testing.assert_array_equal(read_states(with_object(tmp_path / "string.mat", version, "string")), H)
    path = with_object(tmp_path / "table.mat", version, "table")
    np.testing.assert_array_equal(read_states(path, variable="H"), H)
    for variable, message in [(None, r"T \(a MATLAB table\).*variable="), ("T", "T is a MATLAB table")]:
        with pytest.raises(ValueError, match=message):
            read_states(path, variable=variable)


def test_sparse_matrices_are_named(tmp_path):
    scipy.io.savemat(tmp_path / "v5.mat", {"S": scipy.sparse.csc_array(np.eye(3, dtype=bool)), "snr": SNR})
    with h5py.File(tmp_path / "v73.mat", "w") as file:
        file["S/data"], file["snr"] = np.ones(3), SNR
        file["S"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=3)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"S \(a sparse matrix\)"):
            read_states(path)


def test_doubles_stored_as_small_integers_stay_doubles(tmp_path):
    real, imaginary = element(2, bytes([200, 100])), element(1, struct.pack("2b", -3, 4))
    parts = matrix(6, (2, 1), b"x", real), matrix(0x806, (2, 1), b"z", real, imaginary)
    x, z = (read_states(with_elements(tmp_path / "m.mat", {}, *parts), variable=name) for name in "xz")
    assert (x.dtype, x.tolist(), z.dtype, z.tolist()) == (float, [[200], [100]], complex, [[200 - 3j], [100 + 4j]])


@pytest.mark.skipif(not SAVED_BY_MATLAB.is_dir(), reason="SciPy is installed without its tests")
def test_files_that_matlab_saved():
    for path in SAVED_BY_MATLAB.glob("test3dmatrix*.mat"):
        states = read_states(path, sample_axis=0)
        assert states.dtype == float and states.tolist() == np.arange(1, 25).reshape(2, 3, 4, order="F").tolist()
    for path in SAVED_BY_MATLAB.glob("testcomplex*.mat"):
        np.testing.assert_allclose(read_states(path).ravel(), np.exp(1j * np.pi / 4 * np.arange(9)), atol=1e-15)
    with pytest.raises(ValueError, match="function_handle"):
        read_states(SAVED_BY_MATLAB / "sqr.mat")


def test_the_samples_of_a_matlab_array(mat):
    h = channels(50, 8, 4)
    path = mat(H=np.moveaxis(h, 0, -1))
    with pytest.raises(ValueError, match="sample_axis="):
        read_states(path)
    for options in ({"sample_axis": -1}, {"state_shape": (8, 4)}, {"state_shape": (None, 4)}):
        np.testing.assert_array_equal(read_states(path, **options), h)
    np.testing.assert_array_equal(read_states(mat(H=h[:3]), state_shape=(8, 4)), h[:3])


@pytest.mark.parametrize("shape", [(30, 1, 2, 1, 4, 1, 1), (1, 30, 2, 4), (30, 2, 4, 1)])
def test_spare_axes_of_length_one(tmp_path, shape):
    np.save(tmp_path / "h.npy", H.reshape(shape))
    for state_shape in [(2, 4), (None, None), [(None,), (None, None)]]:
        np.testing.assert_array_equal(read_states(tmp_path / "h.npy", state_shape=state_shape), H)


def test_the_command_line_settles_axes_by_the_problem(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    points = np.repeat([[0.0, 1, 2], [5, 5, 9]], 4, axis=0)
    np.save("train.npy", points.reshape(8, 1, 3, 1))
    scipy.io.savemat("test.mat", {"points": points.T})
    Path("today.csv").write_text('a,b,c\n"5,000",5,9\n0,1,2\n')

    def run(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    report = run("design squared_error --states train.npy --test test.mat --size 2 --out b.npz")
    assert report["mean_utility"] == pytest.approx(0, abs=1e-4)
    indices = run("encode b.npz --states test.mat")
    assert indices in ([0] * 4 + [1] * 4, [1] * 4 + [0] * 4)
    assert run("encode b.npz --states today.csv --decimal ,") == [indices[-1], indices[0]]


@pytest.mark.parametrize("names", ["ri", "IQ", "QI", ("Im", "Re"), ("real", "imag")])
@pytest.mark.parametrize("kind", ["i1", ">i2", "u4", "f2", "f8"])
def test_pairs_are_complex_numbers(tmp_path, names, kind):
    pair = (2, 3) if names[0] in ("Q", "Im") else (3, 2)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["H"] = np.array([pair] * 5, [(name, kind) for name in names])
    assert read_states(tmp_path / "m.h5").tolist() == [3 + 2j] * 5


def test_packed_and_missing_values(tmp_path):
    with h5py.File(tmp_path / "m.nc", "w") as file:
        load = file.create_dataset("load", (3, 2), "i2", fillvalue=-32767)
        load[:2] = [[100, -1], [-9, 50]]
        load.attrs.update(scale_factor=[0.5], add_offset=[2.0], _FillValue=np.int16([-1]), missing_value=-9)
        file.create_dataset("time", data=np.arange(3)).make_scale()
    np.testing.assert_array_equal(read_states(tmp_path / "m.nc"), [[52, np.nan], [np.nan, 27], [np.nan, np.nan]])
    scipy.io.netcdf_file(tmp_path / "old.nc", "w").close()
    with pytest.raises(ValueError, match="netCDF-3"):
        read_states(tmp_path / "old.nc")


def test_links(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["runs/7/H"] = H
        file["same"], file["latest"] = file["runs/7/H"], h5py.SoftLink("/runs/last")
        file["runs/last"], file["loop"] = h5py.SoftLink("7"), h5py.SoftLink("/loop")
    for variable in (None, "same", "/latest/H"):
        np.testing.assert_array_equal(read_states(tmp_path / "m.h5", variable=variable), H)
    with pytest.raises(ValueError, match="nest more than"):
        read_states(tmp_path / "m.h5", variable="loop")
    with h5py.File(tmp_path / "outer.h5", "w") as file:
        file["far"], file["near"], file["snr"] = h5py.ExternalLink("m.h5", "same"), h5py.SoftLink("/far"), SNR
    for variable in (None, "near"):
        with pytest.raises(ValueError, match="stored in another file"):
            read_states(tmp_path / "outer.h5", variable=variable)


def test_ragged_arrays_are_named_and_not_passed_over(tmp_path):
    np.savez(tmp_path / "m.npz", H=cell([H, H[:5]]), snr=SNR)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["snr"] = SNR
        file.create_dataset("H", (2,), h5py.vlen_dtype(float))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"H \(an? (ragged|array of pickled)"):
            read_states(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_writing_replaces_no_pipe_and_no_read_only_file(tmp_path):
    pipe, kept = tmp_path / "pipe.csv", tmp_path / "kept.csv"
    os.mkfifo(pipe)
    kept.write_text("old")
    kept.chmod(0o444)
    for path, message in [(pipe, "a pipe"), (kept, "read-only")]:
        with pytest.raises(OSError, match=message), replacing(path) as file:
            file.write(b"new")
    assert pipe.is_fifo() and kept.read_text() == "old" and len(os.listdir(tmp_path)) == 2
