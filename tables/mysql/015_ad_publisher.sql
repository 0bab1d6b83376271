CREATE TABLE ad_publisher (
    `date` DATE NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    publisher VARCHAR(255) NOT NULL,
    click_count BIGINT NOT NULL,
    invalid_count BIGINT NOT NULL,
    PRIMARY KEY (`date`, ad_id, publisher)
) $options COMMENT='adflow 015'
