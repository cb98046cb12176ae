import h5py
import hdf5storage
import numpy as np
import pytest
import scipy.io
from conftest import channels, gains
from hypothesis import given
from hypothesis import strategies as st

from doqjax import read_states

TABLE = [[1.5, -2.0], [0.25, 4e-3], [3.0, 7.0]]


def read(tmp_path, text, **options):
    (tmp_path / "states.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_states(tmp_path / "states.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n0.25,4e-3\n3,7\n",
        "\ufeffa,b\r\n1.5,-2\r\n0.25,4E-03\r\n3,7",
        "Gains\r\ra,b\r1.5,-2\r\r0.25,4e-3\r3,7\r",
        '\ufeff"1.5","-2"\r\n"0.25","4e-3"\r\n"3","7"\r\n',
        "ort,a,b\nKöln,1.5,-2\nMünchen,0.25,4e-3\nUlm,3,7\n".encode("cp1252"),
        "Gains\r\r\n\r\r\na,b\r\r\n1.5,-2\r\r\n0.25,4e-3\r\r\n3,7\r\r\n",
        "\ufeff\r\n\r\nGains\r\n\r\na,b\r\n1.5,-2\r\n0.25,4e-3\r\n3,7\r\n",
        "1,5;-2\n0,25;0,004\n3;7\n",
        "a\tb\n1,5\t-2\n0,25\t0,004\n3\t7\n",
        "  1.5   -2\n  0.25  4e-3\n  3  7\n",
        "1.5, -2\n0.25, 4e-3\n3, 7\n",
        '"1,5","-2"\n"0,25","0,004"\n"3","7"\n',
        "Gains of 2024, site 3\n\na,b\n\n1.5,-2\n,\n0.25,4e-3\n3,7\n\n",
        "# measured\nsep=;\na;b;\nkW;kW;\n1.5;-2;\n0.25;4e-3;\n3;7;\n",
        "date,0.0,0.5\n2011-07-01,1.5,-2\n2011-07-02,0.25,4e-3\n2011-07-03,3,7\n",
        "01.07.2011;1,5;-2\n02.07.2011;0,25;0,004\n03.07.2011;3;7\n",
        ",0,1\n0,1.5,-2\n1,0.25,4e-3\n2,3,7\n",
        "0,1\n1.5,-2\n0.25,4e-3\n3,7\n",
        "id,a,b\n17,1.5,-2\n4,0.25,4e-3\n9,3,7\n",
        "site,a,b\nnorth,1.5,-2\nsouth,0.25,4e-3\neast,3,7\nTotal,4.75,5.004\n",
        "Größe,b\n1.5,-2\n0.25,4e-3\n3,7\n".encode("cp1252"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), TABLE)


@pytest.mark.parametrize(
    "text", ["1+2i,3\n-1.5i,1e-1-2i\n", "(1+2j), (3+0j)\n(0-1.5j), (0.1-2j)\n", "1 + 2i;3\n-1,5i;0,1 - 2i\n"]
)
def test_complex_numbers(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), [[1 + 2j, 3], [-1.5j, 0.1 - 2j]])


@pytest.mark.parametrize("text", ["gain\n1,5\n0,25\n3,00\n", "1,5\n0,25\n3\n", "1.5\n0.25\n3\n", "1,50\n0,25\n3,00\n"])
def test_one_column(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), [[1.5], [0.25], [3]])


@given(seed=st.integers(0, 2**31), separator=st.sampled_from(",;\t |"), header=st.booleans(), columns=st.integers(1, 6))
def test_written_tables_come_back(tmp_path_factory, seed, separator, header, columns):
    table = gains(9, columns, seed) - 1
    lines = [[f"g{i}" for i in range(columns)]] * header + [map(repr, row) for row in table.tolist()]
    np.testing.assert_allclose(
        read(tmp_path_factory.mktemp("t"), "\n".join(map(separator.join, lines))), table, rtol=1e-12
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,\n5,6\n", "line 3, column b, is empty"),
        ("a,b\n1,2\n3,oops\n5,6\n", "line 3, column b, holds 'oops'"),
        ("a,b\n1,2 kW\n3,4 kW\n", "holds '2 kW'"),
        ("1.5,2\n3,4,5\n6,7\n8,9\n", "line 2 has more than 2"),
        ('a,b\n"1,234",2\n"5,678",3\n', "decimal comma or a thousands"),
        ("0.0,0.5,1.0,1.5\n3,1,4,1\n5,9,2,6\n", "header=True or False"),
        ("gain\n1,5\n2,25\n", "one number under a header"),
        ("a,b\n1.5,2\n#DIV/0!,3\n4,5\n", "line 3, column a, holds '#DIV/0!'"),
        ("a,b\n1.5,2\n(3.5),3\n4,5\n", "line 3, column a"),
        (",53\n5,63.5\n10,59\n", "line 1, column 1, is empty"),
        ("a,b\n", "no table of numbers"),
        ("", "no table of numbers"),
        ("1.5,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_broken_or_ambiguous_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_a_long_table_with_a_comment_far_down(tmp_path):
    table = read(tmp_path, "a;b\n" + "1,5;2\n" * 300_000 + "# a pause\n0,25;3\n")
    assert table.shape == (300_001, 2) and table[[0, -2, -1]].tolist() == [[1.5, 2], [1.5, 2], [0.25, 3]]


def test_folding_time_steps_into_days(tmp_path):
    lines = [f"2011-07-0{day} {hour}:00,{day}{hour},0" for day in (1, 2, 3, 4) for hour in ("00", "12")]
    days = read(tmp_path, "\n".join([",load,sun", *lines]), variable="load", fold=2)
    assert days.tolist() == [[100, 112], [200, 212], [300, 312], [400, 412]]
    with pytest.warns(UserWarning, match="left out 2 of 4 periods"):
        days = read(tmp_path, "\n".join(lines[:4] + lines[5:7]), fold=2)
    assert days[..., 0].tolist() == [[100, 112], [200, 212]]
    with pytest.raises(ValueError, match="8 rows do not fold"):
        read(tmp_path, "\n".join(line.partition(",")[2] for line in lines), fold=3, header=False)


def write_hdf5(path, h):
    with h5py.File(path, "w") as file:
        file["run/H"], file["run/carrier"] = h, 2.4e9


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("h.npy", np.save),
        ("h.npz", lambda path, h: np.savez_compressed(path, H=h, snr=3, note="text")),
        ("v5.mat", lambda path, h: scipy.io.savemat(path, {"H": h, "snr": 3, "note": "text"})),
        (
            "v73.mat",
            lambda path, h: hdf5storage.savemat(str(path), {"H": h, "note": "text"}, store_python_metadata=False),
        ),
        ("h.h5", write_hdf5),
    ],
)
def test_binary_formats(tmp_path, name, write):
    h, path = channels(500, 2, 3), tmp_path / name
    for stored in (h, np.moveaxis(h, 0, -1)):
        path.unlink(missing_ok=True)
        write(path, stored)
        np.testing.assert_array_equal(read_states(path), h)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        read_states(path)


def test_ambiguous_arrays_ask_which(tmp_path):
    np.savez(tmp_path / "two.npz", a=gains(2, 100), b=gains(5))
    with pytest.raises(ValueError, match=r"a \(2, 100\), b \(5, 2\); choose one"):
        read_states(tmp_path / "two.npz")
    with pytest.raises(ValueError, match="sample_axis"):
        read_states(tmp_path / "two.npz", variable="a")
    assert read_states(tmp_path / "two.npz", variable="a", sample_axis=-1).shape == (100, 2)


def test_files_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("doqjax.files.safety.MAX_BYTES", 100_000)
    zeros = np.zeros((50_000, 2))
    np.save(tmp_path / "big.npy", zeros)
    np.savez_compressed(tmp_path / "big.npz", zeros)
    scipy.io.savemat(tmp_path / "big.mat", {"a": zeros}, do_compression=True)
    with h5py.File(tmp_path / "big.h5", "w") as file:
        file.create_dataset("a", data=zeros, compression="gzip")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="more than the limit.*mmap_mode"):
            read_states(path)


def test_the_measured_files(data):
    wide = read_states(data / "household_load_wide.csv")
    assert wide.shape == (366, 48) and wide[0, 0] == 0.392
    np.testing.assert_allclose(read_states(data / "household_load_long.csv", variable="GC", fold=48), wide)
    assert read_states(data / "ruspini.csv").shape == (75, 2)
    assert read_states(data / "channels_samples_last.mat").shape == (10_000, 2, 4)
    measured = read_states(data / "wifi_4x4_measured.mat", variable="csi_data", sample_axis=(0, 1))
    assert measured.shape == (93 * 256, 4, 4) and measured.dtype.kind == "c"
